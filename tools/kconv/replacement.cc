#include "tools/kconv/replacement.h"

#include <algorithm>
#include <map>
#include <set>

#include "convert/executor/only_copy.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

void add_home_counts(const ExpertGeometry& geometry, const ExtractOptions& options,
                     Postscript& postscript) {
  const Selection selection(geometry, options.layers, options.experts);
  const Placement placement(
      system_files(), geometry,
      {.replaced_folders = options.placement.replaced_folders, .force = true});
  std::map<size_t, uint64_t> experts_by_homes;
  uint64_t total = 0;
  for (size_t i = 0; i < geometry.count(); ++i) {
    if (!selection.contains(geometry.at(i))) continue;
    ++experts_by_homes[placement.copy_count(i)];
    ++total;
  }
  std::string counts;
  for (const auto& [homes, experts] : experts_by_homes) {
    counts += fmt::format("{}{} home(s): {}", counts.empty() ? "" : ", ", homes, experts);
  }
  postscript.text += fmt::format("check-homes: {} experts; homes per expert: {}\n", total, counts);
  if (experts_by_homes.contains(0)) {
    postscript.notes.push_back(
        fmt::format("these folders have no home for {} of the experts", experts_by_homes[0]));
  }
  postscript.members.emplace_back([experts_by_homes](JsonWriter& document) {
    document.key("experts_by_homes").begin_object();
    for (const auto& [homes, experts] : experts_by_homes) {
      document.member(std::to_string(homes), experts);
    }
    document.end();
  });
}

void check_done_file(const std::string& path, const Plan& plan) {
  FileSystem& files = system_files();
  for (const Home& home : plan.homes) {
    if (!same_place(parent_path(path), plan.real_path(home.name))) continue;
    fail_usage("{}: is in a folder that may hold only experts; name another --done-file, or none",
               path);
  }
  const std::optional<FileStatus> existing = files.status(path);
  if (!existing) refuse_if_only_copy(files, path);
  const bool is_list =
      existing && existing->is_regular && existing->size_bytes < 64 * kMiB &&
      read_whole(files, path).find_first_not_of("LE-0123456789\r\n") == std::string::npos;
  if (existing && !is_list) {
    fail_usage("{}: exists and is not a list of experts; name another --done-file", path);
  }
  if (!files.is_writable(parent_path(path))) {
    fail_resource("{}: cannot be created; check that its folder exists and is writable", path);
  }
}

void write_done_file(const std::string& path, const std::string& manifest) {
  const ManifestReader reader(system_files(), manifest);
  std::set<ExpertId> done;
  for (const ManifestFile& file : reader.head().files) {
    if (const std::optional<ExpertId> id = ExpertId::parse(file_name(file.path))) done.insert(*id);
  }
  std::string text;
  for (const ExpertId& id : done) text += fmt::format("L{}-E{}\n", id.layer, id.expert);
  write_whole(system_files(), path, std::array{bytes_of(text)});
}

}  // namespace kconv
