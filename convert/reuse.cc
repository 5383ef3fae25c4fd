#include "convert/reuse.h"

#include <algorithm>
#include <map>

#include "formats/io/path.h"
#include "formats/journal.h"
#include "quant/error.h"

namespace kconv {

Reuse::Reuse(FileSystem& files, const Plan& plan, const std::string& path)
    : pieces_(plan.pieces.size()) {
  const std::string artifact = artifact_of_gguf(files, path);
  const std::string manifest = manifest_path_for(artifact);
  if (!files.status(manifest)) {
    fail_input(
        "{}: is missing, and says what {} was made from; name a finished GGUF that kconv wrote, or "
        "leave out --reuse",
        manifest, path);
  }
  ManifestReader reader(files, manifest);
  ManifestHead head = reader.head();
  if (head.is_folder) {
    fail_usage("--reuse: {} is not a GGUF; name one that \"kconv quantize\" wrote", path);
  }
  head.follow_rename(artifact);
  paths_.push_back(manifest);
  for (const ManifestFile& file : head.files) {
    const bool exists =
        files.status(paths_.emplace_back(join_path(parent_path(artifact), file.path))).has_value();
    inputs_.push_back(exists ? open_input(files, kApartFromModel, parent_path(artifact), file.path)
                             : nullptr);
  }

  std::vector<bool> is_unchanged;
  for (const InputFile* input : plan.source.inputs()) {
    is_unchanged.push_back(std::ranges::count(head.sources, SourceStamp::of(*input)) != 0);
  }
  findings_ = SourceFindings::of(head).carried_over(head.sources, plan.source);
  std::multimap<std::pair<uint64_t, uint64_t>, size_t> by_parameters;
  for (size_t i = 0; i < plan.pieces.size(); ++i) {
    if (!plan.sections[plan.pieces[i].section].is_tensor) continue;
    const Hash hash = parameters_hash(plan, plan.pieces[i]);
    by_parameters.emplace(std::pair(hash.high, hash.low), i);
  }
  reader.for_each_piece([&](const ManifestPiece& old) {
    const Extent data{inputs_[old.file].get(), old.offset_bytes, old.size_bytes};
    if (data.input == nullptr || data.end_bytes() > data.input->status.size_bytes) return;
    auto [match, end] = by_parameters.equal_range({old.parameters.high, old.parameters.low});
    for (; match != end; ++match) {
      const Piece& piece = plan.pieces[match->second];
      if (piece.size_bytes != old.size_bytes) continue;
      pieces_[match->second] = {data, old.digest,
                                std::ranges::all_of(reads_of(plan, piece), [&](const Extent& read) {
                                  return is_unchanged[read.input->index];
                                })};
    }
  });
}

void add_reuse(FileSystem& files, const std::string& path, Plan& plan) {
  plan.reuse = std::make_shared<Reuse>(files, plan, path);
  const std::vector<std::string>& paths = plan.reuse->paths();
  plan.source.option_files.insert(plan.source.option_files.end(), paths.begin(), paths.end());
}

}  // namespace kconv
