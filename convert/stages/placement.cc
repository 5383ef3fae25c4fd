#include "convert/stages/placement.h"

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

Placement::Placement(FileSystem& files, const ExpertGeometry& geometry,
                     const PlacementOptions& options)
    : masks_(geometry.count()) {
  for (const std::string& folder : options.replaced_folders) {
    if (!is_folder(files, folder)) {
      fail_usage("{}: is not a folder; give --replace-in the folders that hold the old experts",
                 folder);
    }
    add_folder(folder);
  }
  std::vector<size_t> turns;
  turns.reserve(options.out_folders.size());
  for (const std::string& folder : options.out_folders) turns.push_back(add_folder(folder));
  for (size_t expert = 0; expert < masks_.size() && !turns.empty(); ++expert) {
    masks_[expert] = 1U << turns[expert % turns.size()];
  }
  for (size_t folder = 0; folder < folders_.size() && !options.replaced_folders.empty(); ++folder) {
    if (is_folder(files, folders_[folder])) add_existing(files, geometry, folder, options.force);
  }
}

size_t Placement::add_folder(const std::string& folder) {
  constexpr size_t kMostFolders = 32;
  for (size_t i = 0; i < folders_.size(); ++i) {
    if (same_place(folders_[i], folder)) return i;
    if (same_place(folders_[i], parent_path(folder)) ||
        same_place(parent_path(folders_[i]), folder)) {
      fail_usage("{}: holds, or lies in, the expert folder {}; name folders that are apart", folder,
                 folders_[i]);
    }
  }
  if (folders_.size() == kMostFolders) {
    fail_usage("{}: is one folder too many; spread the experts over at most {}", folder,
               kMostFolders);
  }
  folders_.push_back(named_path(folder));
  return folders_.size() - 1;
}

// Some files may be damaged, but if none has the right size they are not this model's.
void Placement::add_existing(FileSystem& files, const ExpertGeometry& geometry, size_t folder,
                             bool force) {
  const std::unique_ptr<Directory> directory = files.open_directory(folders_[folder]);
  std::string foreign;
  std::string misfit;
  bool has_fit = false;
  for (const std::string& name : directory->names()) {
    const std::optional<ExpertId> id = ExpertId::parse(name);
    if (!id) continue;
    const std::optional<size_t> expert = geometry.index_of(*id);
    if (expert) masks_[*expert] |= 1U << folder;
    (expert ? misfit : foreign) = name;
    has_fit = has_fit || geometry.accepts_size(
                             directory->status(name.c_str()).value_or(FileStatus{}).size_bytes);
  }
  if (force || (foreign.empty() && (has_fit || misfit.empty()))) return;
  fail_usage(
      "{}: is not an expert of this model's {}; check the source and the folder, or add --force",
      join_path(folders_[folder], foreign.empty() ? misfit : foreign),
      foreign.empty() ? "size" : "layers");
}

void Placement::house_the_homeless() {
  for (uint32_t& mask : masks_) mask = mask == 0 ? 1 : mask;
}

}  // namespace kconv
