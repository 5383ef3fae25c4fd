#include "formats/store_location.h"

#include <algorithm>
#include <map>

#include "formats/io/path.h"
#include "formats/journal.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::optional<std::string> record_at(FileSystem& files, const std::string& path) {
  if (is_unfinished(files, path)) return path;
  std::string linked = read_home_link(files, path).value_or(path);
  if (files.status(linked) || is_unfinished(files, linked)) return linked;
  return std::nullopt;
}

std::string find_home(FileSystem& files, const std::string& spine_path, const std::string& recorded,
                      bool is_primary) {
  const std::string folder = parent_path(spine_path);
  const std::string beside = join_path(folder, file_name(recorded));
  std::vector<std::string> places{join_path(folder, recorded), recorded, beside};
  if (is_primary) places.push_back(join_path(folder, kExpertFolder));
  // Where a store was copied or moved from, there may be other experts by now.
  const bool is_of_store =
      file_name(spine_path) == kSpineName && file_name(recorded) == kExpertFolder && is_primary;
  if (is_of_store || files.status(join_path(parent_path(recorded), file_name(spine_path)))) {
    places.insert(places.begin(), beside);
  }
  const auto found = std::ranges::find_if(
      places, [&](const std::string& place) { return holds_experts(files, place); });
  return found == places.end() ? recorded : *found;
}

}  // namespace

std::string own_manifest_path(FileSystem& files, const std::string& part) {
  return manifest_path_for(files.follow_links(part));
}

namespace {

std::optional<std::string> record_around(FileSystem& files, const std::string& part) {
  for (const std::string& path : {named_path(part), files.follow_links(part)}) {
    const std::string name = file_name(path);
    if (name != kExpertFolder && name != kSpineName && name != kIndexerPrefix) continue;
    if (auto around = record_at(files, own_manifest_path(files, parent_path(path)))) return around;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_manifest(FileSystem& files, const std::string& part) {
  const std::optional<std::string> own = record_at(files, own_manifest_path(files, part));
  return own ? own : record_around(files, part);
}

std::optional<FoundManifest> read_manifest_of(FileSystem& files, const std::string& part) {
  try {
    std::optional<std::string> path = find_manifest(files, part);
    // Until a job on the part alone has finished, the part is as its store recorded it.
    if (path && !files.status(*path)) path = record_around(files, part);
    if (!path || !files.status(*path)) return std::nullopt;
    return FoundManifest{*path, ManifestReader(files, *path).head()};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return std::nullopt;
  }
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
  std::vector<std::string> homes;
  if (const std::optional<FoundManifest> found = read_manifest_of(files, spine_path)) {
    homes = homes_of(artifact_of(files, found->path, found->head), found->head);
  }
  const std::array recorded{keys.primary_folder, keys.second_folder};
  homes.resize(std::max<size_t>(homes.size(), keys.second_folder.empty() ? 1 : 2));
  for (size_t i = 0; i < std::min(homes.size(), recorded.size()); ++i) {
    if (!recorded[i].empty() && (homes[i].empty() || !holds_experts(files, homes[i]))) {
      homes[i] = find_home(files, spine_path, recorded[i], i == 0);
    }
  }
  return homes;
}

bool was_left_out(FileSystem& files, const std::string& home, const std::string& artifact,
                  const ManifestHead& head) {
  // A listed folder that is gone may be this one, under a new name.
  return read_home_link(files, own_manifest_path(files, home)) &&
         std::ranges::none_of(homes_of(artifact, head), [&](const std::string& listed) {
           return same_place(listed, home) || !is_folder(files, listed);
         });
}

bool is_hashed_norm(std::string_view name) {
  return name == "output_norm.weight" || name.ends_with(".attn_norm.weight");
}

Hash hash_of_norms(const std::map<std::string, std::vector<float>>& norms) {
  Hasher hasher;
  for (const auto& [name, values] : norms) {
    hasher.add({reinterpret_cast<const uint8_t*>(values.data()), kF32.bytes_for(values.size())});
  }
  return hasher.result();
}

bool has_other_norms(const GgufModel& spine, const Origin& origin) {
  if (origin.norms == Hash{}) return false;
  std::map<std::string, std::vector<float>> norms;
  for (const GgufTensor& tensor : spine.tensors) {
    if (!is_hashed_norm(tensor.name)) continue;
    // Another tool has changed this spine, which says nothing of its checkpoint.
    if (*tensor.codec != kF32 || tensor.data.size_bytes > kMiB) return false;
    std::vector<float>& values = norms[tensor.name];
    values.resize(element_count(tensor.shape));
    tensor.data.input->file->read(tensor.data.offset_bytes, writable_bytes(std::span(values)));
  }
  return hash_of_norms(norms) != origin.norms;
}

bool records_other_bytes(FileSystem& files, const std::string& part, const std::string& whole) {
  struct Span {
    uint64_t offset_bytes;
    uint64_t size_bytes;
    Hash output;
  };
  std::map<std::string, std::vector<Span>> by_name;
  ManifestReader first(files, part);
  first.for_each_piece([&](const ManifestPiece& piece) {
    const std::string name = file_name(first.head().files[piece.file].path);
    if (!ExpertId::parse(name)) return;
    by_name[name].push_back({piece.offset_bytes, piece.size_bytes, piece.digest.output});
  });
  bool differs = false;
  ManifestReader second(files, whole);
  second.for_each_piece([&](const ManifestPiece& piece) {
    for (const Span& span : by_name[file_name(second.head().files[piece.file].path)]) {
      differs |= span.offset_bytes == piece.offset_bytes && span.size_bytes == piece.size_bytes &&
                 span.output != piece.digest.output;
    }
  });
  return differs;
}

}  // namespace kconv
