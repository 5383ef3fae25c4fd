#include "runtime/store/open_store.h"

#include "convert/graph/leaves.h"
#include "convert/models/kimi_k3.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

// What ds4 always uses, and so what a user who kept only the .bin file has been getting.
constexpr uint64_t kUsualTopK = 2048;

// A store's own spine is withdrawn before any of its experts is replaced.
void refuse_if_in_transition(FileSystem& files, const std::string& home,
                             const std::string& spine_path) {
  const std::optional<std::string> manifest = find_manifest(files, home);
  const std::optional<JournalHead> job =
      manifest ? unfinished_head(files, *manifest) : std::nullopt;
  if (!job || !job->may_replace) return;
  if (!job->is_in_place &&
      same_place(*manifest, find_manifest(files, spine_path).value_or(spine_path))) {
    return;
  }
  fail_input("{}: may hold old and new experts, as {} shows; run the command that began it again",
             home, journal_path_for(*manifest));
}

void check_common_origin(FileSystem& files, std::span<const std::string> homes,
                         const std::string& spine_path, std::vector<std::string>& notes) {
  const std::optional<FoundManifest> spine = read_manifest_of(files, spine_path);
  std::optional<Origin> earlier;
  for (const std::string& home : homes) {
    const std::optional<FoundManifest> own = read_manifest_of(files, home);
    if (!own || !is_folder(files, home)) continue;
    if ((spine && spine->head.origin.has_other_residents(own->head.origin)) ||
        (earlier && earlier->has_other_weights(own->head.origin))) {
      fail_input(
          "{}: was made from another checkpoint than the rest of {}; write the older parts again",
          home, spine_path);
    }
    earlier = own->head.origin;
    if (own->head.is_partial() &&
        files.open_directory(home)->names().size() > own->head.files.size()) {
      notes.push_back(home + " was only partly replaced; check it with \"kconv verify\"");
    }
  }
}

}  // namespace

std::unique_ptr<ExpertCache> open_experts(FileSystem& files, const GgufModel& spine,
                                          const StoreOptions& options,
                                          std::vector<std::string>& notes) {
  Spine layout(spine);
  for (const std::string& home : options.homes) {
    if (!is_folder(files, home)) {
      fail_input("{}: is not a folder; give --experts the folder of expert files", home);
    }
  }
  std::vector<std::string> homes = options.homes.empty()
                                       ? find_homes(files, spine.inputs.front()->path, layout.keys)
                                       : options.homes;
  for (const std::string& home : homes) {
    refuse_if_in_transition(files, home, spine.inputs.front()->path);
  }
  check_common_origin(files, homes, spine.inputs.front()->path, notes);
  return std::make_unique<ExpertCache>(files, std::move(layout), std::move(homes),
                                       options.cache_bytes);
}

std::vector<IndexerTensor> attach_indexer(FileSystem& files, const Spine& spine,
                                          const StoreOptions& options, InputFiles& inputs,
                                          Model& model) {
  if (options.indexer == "none" ||
      model.metadata.string("general.architecture") != kKimiK3.gguf_name) {
    return {};
  }
  const std::string& spine_path = inputs.front()->path;
  const std::string path =
      options.indexer.empty() ? indexer_prefix_for(spine_path) + ".bin" : options.indexer;
  const bool is_there = files.status(path).has_value();
  if (!is_there && !options.indexer.empty()) {
    fail_input("{}: no such indexer file; check the path", path);
  }
  const bool is_wanted = !options.indexer.empty() || is_of_k31(files, spine_path, spine);
  if (is_there != is_wanted) {
    model.notes.push_back(
        is_there
            ? path +
                  " is not used, since nothing says that this spine is K3.1's; if it is, add "
                  "--indexer"
            : path + " is missing, so a long text will differ from K3.1's; name it with --indexer");
  }
  if (!is_there || !is_wanted) return {};

  std::vector<IndexerTensor> tensors = read_indexer(add_input(files, inputs, ".", path));
  for (const auto& [layer, stored] : tensors) {
    model.tensors.push_back(
        {fmt::format("blk.{}.indexer.{}", layer, stored.name),
         stored_tensor(stored.name, *stored.dtype->codec, stored.shape, stored.data)});
  }
  const std::string description = path.substr(0, path.rfind(".bin")) + ".json";
  if (files.status(description)) {
    model.set_count(kIndexerTopKKey,
                    read_indexer_top_k(add_input(files, inputs, ".", description)));
  } else {
    model.set_count(kIndexerTopKKey, kUsualTopK);
    model.notes.push_back(
        fmt::format("{} is missing, so the indexer keeps {} positions", description, kUsualTopK));
  }
  return tensors;
}

}  // namespace kconv
