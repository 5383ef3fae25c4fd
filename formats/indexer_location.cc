#include "formats/indexer_location.h"

#include <algorithm>

#include "formats/checkpoint_entry.h"
#include "formats/indexer_file.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/store_location.h"

namespace kconv {
namespace {

Json recorded_config(FileSystem& files, const std::string& manifest) {
  Json config;
  ManifestReader(files, manifest)
      .for_each_piece([](const ManifestPiece&) {},
                      [&](const RecordReader& record) {
                        if (record.tag() == "config") {
                          config = Json::parse(record.text(1), manifest);
                        }
                      });
  return config;
}

const Json& indexer_settings(const Json& config) {
  const Json& inner = config["text_config"]["dsa_config"];
  return inner.is_null() ? config["dsa_config"] : inner;
}

bool has_indexer(const Json& config) {
  return !indexer_settings(config)["dsa_layers"].items().empty();
}

}  // namespace

std::string indexer_prefix_for(const std::string& spine_path) {
  return join_path(parent_path(spine_path), kIndexerPrefix);
}

std::optional<bool> is_of_k31(FileSystem& files, const std::string& spine_path,
                              const Spine& spine) {
  const std::optional<FoundManifest> own = read_manifest_of(files, spine_path);
  // A store's config comes after the records of all its experts.
  if (own && own->head.experts && !own->head.is_partial()) {
    return std::ranges::any_of(own->head.files, [](const ManifestFile& file) {
      return file.path.starts_with(kIndexerPrefix);
    });
  }
  if (own) return has_indexer(recorded_config(files, own->path));
  if (spine.name.find("3.1") != std::string::npos || file_name(spine_path).starts_with("k31")) {
    return true;
  }
  return std::nullopt;
}

bool may_be_of_k31(FileSystem& files, const std::string& spine_path, const Spine& spine) {
  if (const std::optional<bool> known = is_of_k31(files, spine_path, spine)) return *known;
  const std::string prefix = indexer_prefix_for(spine_path);
  InputFiles read;
  if (files.status(prefix + ".bin") || find_indexer_top_k(files, spine_path, prefix, read)) {
    return true;
  }
  return std::ranges::any_of(find_homes(files, spine_path, spine.keys), [&](const auto& home) {
    const std::optional<FoundManifest> own = read_manifest_of(files, home);
    return own && has_indexer(recorded_config(files, own->path));
  });
}

std::optional<uint64_t> find_indexer_top_k(FileSystem& files, const std::string& spine_path,
                                           const std::string& prefix, InputFiles& inputs) {
  if (files.status(prefix + ".json")) {
    return read_indexer_top_k(add_input(files, inputs, ".", prefix + ".json"));
  }
  Json config;
  const std::string meta = join_path(parent_path(spine_path), kMetaFolder);
  if (const std::optional<FoundManifest> own = read_manifest_of(files, spine_path)) {
    config = recorded_config(files, own->path);
  } else if (files.status(join_path(meta, kConfigName))) {
    config = read_json(kConfigLimit, add_input(files, inputs, meta, std::string(kConfigName)));
  }
  const uint64_t count = indexer_settings(config)["index_topk"].count().value_or(0);
  return count != 0 && count <= INT32_MAX ? std::optional(count) : std::nullopt;
}

}  // namespace kconv
