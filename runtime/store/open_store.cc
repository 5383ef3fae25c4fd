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

void refuse_if_in_transition(FileSystem& files, const std::string& home) {
  const std::optional<std::string> manifest = find_manifest(files, home);
  if (!manifest || !is_unfinished(files, *manifest)) return;
  const std::optional<JournalHead> head =
      Journal(files, journal_path_for(*manifest), false)
          .read([](uint64_t, const PieceDigest&) {}, [](uint64_t, uint64_t) {});
  if (!head || !head->is_in_place) return;
  fail_input("{}: holds old and new experts, as {} shows; run the --replace-in that began it again",
             home, journal_path_for(*manifest));
}

}  // namespace

std::unique_ptr<ExpertCache> open_experts(FileSystem& files, const GgufModel& spine,
                                          const StoreOptions& options) {
  Spine layout(spine);
  for (const std::string& home : options.homes) {
    if (!is_folder(files, home))
      fail_input("{}: is not a folder; give --experts the folder of expert files", home);
  }
  std::vector<std::string> homes = options.homes.empty()
                                       ? find_homes(files, spine.inputs.front()->path, layout.keys)
                                       : options.homes;
  for (const std::string& home : homes) refuse_if_in_transition(files, home);
  return std::make_unique<ExpertCache>(files, std::move(layout), std::move(homes),
                                       options.cache_bytes);
}

std::vector<IndexerTensor> attach_indexer(FileSystem& files, const Spine& spine,
                                          const StoreOptions& options, InputFiles& inputs,
                                          Model& model) {
  if (options.indexer == "none" ||
      model.metadata.string("general.architecture") != kKimiK3.gguf_name)
    return {};
  const std::string& spine_path = inputs.front()->path;
  const std::string path =
      options.indexer.empty() ? indexer_prefix_for(spine_path) + ".bin" : options.indexer;
  const bool is_there = files.status(path).has_value();
  if (!is_there && !options.indexer.empty())
    fail_input("{}: no such indexer file; check the path", path);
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
