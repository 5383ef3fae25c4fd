#include "formats/store_location.h"

#include <algorithm>

#include "formats/io/path.h"
#include "formats/journal.h"

namespace kconv {
namespace {

bool is_recorded(FileSystem& files, const std::string& manifest) {
  return files.status(manifest) || is_unfinished(files, manifest);
}

std::string find_home(FileSystem& files, const std::string& spine_path, const std::string& recorded,
                      bool is_primary) {
  const std::string folder = parent_path(spine_path);
  const std::string beside = join_path(folder, file_name(recorded));
  std::vector<std::string> places{join_path(folder, recorded), recorded, beside};
  if (is_primary) places.push_back(join_path(folder, kExpertFolder));
  // The recorded folder of a store that was copied is still there, with a spine of its own.
  if (files.status(join_path(parent_path(recorded), file_name(spine_path)))) {
    places.insert(places.begin(), beside);
  }
  const auto found = std::ranges::find_if(
      places, [&](const std::string& place) { return holds_experts(files, place); });
  return found == places.end() ? recorded : *found;
}

}  // namespace

std::optional<std::string> find_manifest(FileSystem& files, const std::string& part) {
  const std::string own = manifest_path_for(part);
  if (is_unfinished(files, own)) return own;
  if (const std::string linked = read_home_link(files, own).value_or(own);
      is_recorded(files, linked)) {
    return linked;
  }
  const std::string name = file_name(named_path(part));
  const std::string around = manifest_path_for(parent_path(named_path(part)));
  const bool is_inner = name == kExpertFolder || name == kSpineName || name == kIndexerPrefix;
  return is_inner && is_recorded(files, around) ? std::optional(around) : std::nullopt;
}

std::string artifact_of(FileSystem& files, const std::string& manifest_path,
                        const ManifestHead& head) {
  const std::string namesake = manifest_path.substr(0, manifest_path.rfind('.'));
  const std::string recorded = join_path(parent_path(manifest_path), head.artifact);
  // A name that is only a prefix, or a split GGUF's, is not itself a file.
  const bool is_namesake = manifest_path_for(namesake) == manifest_path &&
                           (files.status(namesake) || !files.status(recorded));
  return is_namesake ? namesake : recorded;
}

std::vector<std::string> homes_of(const std::string& artifact, const ManifestHead& head) {
  std::vector<std::string> homes;
  homes.reserve(head.homes.size());
  for (const Home& home : head.homes) homes.push_back(path_within(artifact, head.homes, home.name));
  return homes;
}

bool holds_experts(FileSystem& files, const std::string& folder) {
  return is_folder(files, folder) &&
         std::ranges::any_of(files.open_directory(folder)->names(), starts_like_expert);
}

std::vector<std::string> find_homes(FileSystem& files, const std::string& spine_path,
                                    const StoreKeys& keys) {
  std::vector<std::string> homes{find_home(files, spine_path, keys.primary_folder, true)};
  if (keys.second_folder.empty()) return homes;
  homes.push_back(find_home(files, spine_path, keys.second_folder, false));

  // A spine has room for two homes, and a manifest for any number.
  const std::optional<std::string> manifest = find_manifest(files, spine_path);
  if (manifest && files.status(*manifest)) {
    const ManifestHead head = ManifestReader(files, *manifest).head();
    const std::vector<std::string> all = homes_of(artifact_of(files, *manifest, head), head);
    for (size_t i = homes.size(); i < all.size(); ++i) homes.push_back(all[i]);
  }
  return homes;
}

bool is_of_k31(FileSystem& files, const std::string& spine_path, const Spine& spine) {
  if (spine.name.find("3.1") != std::string::npos || file_name(spine_path).starts_with("k31"))
    return true;
  const auto model_of = [&](const std::string& part) -> std::optional<Hash> {
    const std::optional<std::string> manifest = find_manifest(files, part);
    if (!manifest || !files.status(*manifest)) return std::nullopt;
    return ManifestReader(files, *manifest).head().model;
  };
  const std::string prefix = indexer_prefix_for(spine_path);
  const std::optional<Hash> model = files.status(prefix + ".bin") ? model_of(prefix) : std::nullopt;
  return model && model == model_of(spine_path);
}

std::string indexer_prefix_for(const std::string& spine_path) {
  return join_path(parent_path(spine_path), kIndexerPrefix);
}

}  // namespace kconv
