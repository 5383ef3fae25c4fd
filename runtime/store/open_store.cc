#include "runtime/store/open_store.h"

#include <algorithm>
#include <unordered_set>

#include "convert/graph/leaves.h"
#include "convert/models/kimi_k3.h"
#include "formats/indexer_location.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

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

// Whether the home has experts from before the run that its manifest records.
bool is_partly_replaced(FileSystem& files, const std::string& home, const FoundManifest& own) {
  if (was_left_out(files, home, artifact_of(files, own.path, own.head), own.head)) return true;
  if (!own.head.is_partial()) return false;
  std::unordered_set<std::string> listed;
  for (const ManifestFile& file : own.head.files) listed.insert(file_name(file.path));
  return std::ranges::any_of(files.open_directory(home)->names(), [&](const std::string& name) {
    return ExpertId::parse(name) && !listed.contains(name);
  });
}

void check_common_origin(FileSystem& files, std::span<const std::string> homes,
                         const GgufModel& gguf) {
  const std::string& spine_path = gguf.inputs.front()->path;
  const std::optional<FoundManifest> spine = read_manifest_of(files, spine_path);
  std::optional<Origin> earlier;
  for (const std::string& home : homes) {
    const std::optional<FoundManifest> own = read_manifest_of(files, home);
    if (!own || !is_folder(files, home)) continue;
    const bool is_taken_over =
        spine && spine->head.stage == "extract" && own->head.stage == "extract" &&
        !same_place(spine->path, own->path) && records_other_bytes(files, own->path, spine->path);
    if (is_taken_over ||
        (spine ? spine->head.origin.has_other_residents(own->head.origin)
               : has_other_norms(gguf, own->head.origin)) ||
        (earlier && earlier->has_other_weights(own->head.origin))) {
      fail_input(
          "{}: was made from another checkpoint than the rest of {}; write the older parts again",
          home, spine_path);
    }
    earlier = own->head.origin;
    // Experts that were written again from the store's own checkpoint mix nothing.
    const bool is_mended = spine && spine->head.experts && !spine->head.is_partial() &&
                           !same_place(spine->path, own->path) && !own->head.follows_replacement &&
                           !spine->head.origin.has_other_weights(own->head.origin);
    if (is_partly_replaced(files, home, *own) &&
        (!is_mended || records_other_bytes(files, own->path, spine->path))) {
      fail_input(
          "{}: was only partly replaced, and so may mix two checkpoints; replace the rest of its "
          "experts with \"kconv extract --replace-in\"",
          home);
    }
  }
}

bool may_have_indexer(const GgufMetadata& metadata, const StoreOptions& options) {
  return options.indexer != "none" && metadata.string("general.architecture") == kKimiK3.gguf_name;
}

}  // namespace

std::unique_ptr<ExpertCache> open_experts(FileSystem& files, const GgufModel& spine,
                                          const StoreOptions& options) {
  Spine layout(spine);
  for (const std::string& home : options.homes) {
    if (!is_folder(files, home)) {
      fail_input("{}: is not a folder; give --experts the folder of expert files", home);
    }
  }
  const std::vector<std::string> homes =
      options.homes.empty() ? find_homes(files, spine.inputs.front()->path, layout.keys)
                            : options.homes;
  // First, so that a replacement which begins after the checks is noticed too.
  auto cache = std::make_unique<ExpertCache>(files, std::move(layout), homes, options.cache_bytes);
  for (const std::string& home : homes) {
    refuse_if_in_transition(files, home, spine.inputs.front()->path);
  }
  check_common_origin(files, homes, spine);
  return cache;
}

std::vector<IndexerTensor> attach_indexer(FileSystem& files, const Spine& spine,
                                          const StoreOptions& options, InputFiles& inputs,
                                          Model& model) {
  if (!may_have_indexer(model.metadata, options)) return {};
  const std::string& spine_path = inputs.front()->path;
  const std::string path =
      options.indexer.empty() ? indexer_prefix_for(spine_path) + ".bin" : options.indexer;
  if (options.indexer.empty()) {
    if (!files.status(path) || is_of_k31(files, spine_path, spine) != true) return {};
  } else if (!files.status(path)) {
    fail_input("{}: no such indexer file; check the path", path);
  }

  std::vector<IndexerTensor> tensors = read_indexer(add_input(files, inputs, ".", path));
  for (const auto& [layer, stored] : tensors) {
    model.tensors.push_back(
        {fmt::format("blk.{}.indexer.{}", layer, stored.name),
         stored_tensor(stored.name, *stored.dtype->codec, stored.shape, stored.data)});
  }
  const std::string prefix = path.substr(0, path.rfind(".bin"));
  const std::optional<FoundManifest> own = read_manifest_of(files, prefix);
  const std::optional<FoundManifest> of_spine = read_manifest_of(files, spine_path);
  if (own && of_spine && own->head.origin.has_other_residents(of_spine->head.origin)) {
    fail_input(
        "{}: was made from another checkpoint than {}; write it again with \"kconv extract "
        "--out-indexer\"",
        path, spine_path);
  }
  const std::optional<uint64_t> top_k = find_indexer_top_k(files, spine_path, prefix, inputs);
  if (!top_k) {
    fail_input(
        "{}.json: is missing, and no manifest or meta/config.json gives index_topk; write it with "
        "\"kconv extract --out-indexer\"",
        prefix);
  }
  model.set_count(kIndexerTopKKey, *top_k);
  return tensors;
}

void TextLimit::check(uint64_t token_count) const {
  if (token_count > tokens) fail_input("{}", refusal);
}

TextLimit limit_without_indexer(FileSystem& files, const GgufModel& spine,
                                const StoreOptions& options) {
  if (!may_have_indexer(spine.metadata, options)) return {};
  const std::string& spine_path = spine.inputs.front()->path;
  const std::string prefix = indexer_prefix_for(spine_path);
  const bool is_there = files.status(prefix + ".bin").has_value();
  if (!may_be_of_k31(files, spine_path, Spine(spine))) return {};
  InputFiles read;
  const uint64_t top_k = find_indexer_top_k(files, spine_path, prefix, read).value_or(0);
  return {top_k,
          fmt::format("{}.bin: {}, and K3.1 needs it{}; name it with --indexer, or attend to every "
                      "position with --indexer none",
                      prefix, is_there ? "may or may not belong to this spine" : "is missing",
                      top_k != 0 ? fmt::format(" beyond {} tokens", top_k) : "")};
}

}  // namespace kconv
