#include "verify/store_parts.h"

#include <algorithm>

#include "convert/models/architecture.h"
#include "formats/indexer_location.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/limits.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Empty for any other file, and for a spine that is too damaged to tell.
std::optional<Spine> read_if_spine(FileSystem& files, const std::string& path) {
  try {
    if (!files.status(path).value_or(FileStatus{}).is_regular) return std::nullopt;
    const GgufModel model = read_gguf(files, path);
    return is_spine(model.metadata) ? std::optional(Spine(model)) : std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return std::nullopt;
  }
}

class Finder {
 public:
  Finder(FileSystem& files, const VerifyOptions& options) : files_(files), options_(options) {}

  std::optional<StoreParts> find(const std::string& named) {
    parts_.geometry = options_.geometry;
    if (options_.geometry) {
      if (!is_folder(files_, named)) {
        fail_input("{}: is not a folder; name the folder that holds the expert files", named);
      }
      const std::string inner = join_path(named, kExpertFolder);
      add_homes({files_.status(inner) ? inner : named}, true);
      return parts_;
    }
    const std::string manifest =
        options_.manifest.empty() ? find_manifest(files_, named).value_or("") : options_.manifest;
    if (!manifest.empty() && files_.status(manifest) && !is_unfinished(files_, manifest)) {
      const ManifestHead head = ManifestReader(files_, manifest).head();
      if (head.experts) return from_manifest(named, manifest, head);
      if (head.is_folder) return std::nullopt;
    }
    if (const std::optional<Spine> spine = read_if_spine(files_, named)) {
      parts_.spines.push_back({named, manifest});
      parts_.geometry = spine->geometry;
      add_homes(find_homes(files_, named, spine->keys), false);
      add_indexer(named, *spine);
    } else if (holds_experts(files_, named)) {
      from_expert_folder(named);
    } else if (is_folder(files_, named) && !files_.status(join_path(named, kConfigName))) {
      from_store_folder(named);
    }
    return parts_.homes.empty() ? std::nullopt : std::optional(parts_);
  }

 private:
  StorePart part(const std::string& path) const {
    const std::optional<std::string> manifest = find_manifest(files_, path);
    // A geometry takes the place of a manifest, but sizes cannot show what a journal does.
    return {path,
            manifest && (!options_.geometry || is_unfinished(files_, *manifest)) ? *manifest : ""};
  }

  bool has_home(const std::string& path) const {
    return std::ranges::any_of(parts_.homes,
                               [&](const StorePart& home) { return same_place(home.path, path); });
  }

  // The folders in the options come in place of `found`, unless the user named one of those too.
  void add_homes(std::vector<std::string> found, bool was_named) {
    if (!was_named && !options_.homes.empty()) found.clear();
    for (const std::string& home : options_.homes) {
      if (!is_folder(files_, home)) {
        fail_input("{}: is not a folder; give --experts the folder of expert files", home);
      }
      found.push_back(home);
    }
    for (const std::string& home : found) {
      if (!has_home(home)) parts_.homes.push_back(part(home));
    }
  }

  void add_indexer(const std::string& spine_path, const Spine& spine) {
    // One that is there may belong to another spine.
    const bool is_wanted = files_.status(indexer_prefix_for(spine_path) + ".bin")
                               ? is_of_k31(files_, spine_path, spine).value_or(false)
                               : may_be_of_k31(files_, spine_path, spine);
    if (parts_.others.empty() && is_wanted) {
      parts_.others.push_back(part(indexer_prefix_for(spine_path)));
    }
  }

  std::vector<std::pair<std::string, Spine>> spines_in(const std::string& folder) const {
    std::vector<std::pair<std::string, Spine>> found;
    for (const std::string& name : sorted_names(files_, folder)) {
      if (!name.ends_with(".gguf") || name.starts_with('.')) continue;
      if (auto spine = read_if_spine(files_, join_path(folder, name))) {
        found.emplace_back(join_path(folder, name), *spine);
      }
    }
    return found;
  }

  void take_geometry_from_meta(const std::string& folder) {
    const std::string config = join_path(join_path(folder, kMetaFolder), kConfigName);
    if (!parts_.geometry && files_.status(config)) {
      parts_.geometry = geometry_in_config(files_, config);
    }
  }

  StoreParts from_manifest(const std::string& named, const std::string& manifest,
                           const ManifestHead& head) {
    const bool is_store = head.homes.at(0).name != ".";
    const bool is_named_part =
        is_store && (file_name(named) == kSpineName || holds_experts(files_, named));
    const std::string artifact =
        options_.manifest.empty() || is_named_part ? artifact_of(files_, manifest, head) : named;
    parts_.artifact = artifact;
    std::vector<std::string> homes = homes_of(artifact, head);
    const bool names_home = holds_experts(files_, named);
    if (names_home) homes.push_back(named);
    add_homes(homes, names_home);
    if (is_store) {
      parts_.spines.push_back(part(join_path(artifact, kSpineName)));
      const auto is_of_indexer = [](const ManifestFile& file) {
        return file.path.starts_with(kIndexerPrefix);
      };
      if (std::ranges::any_of(head.files, is_of_indexer)) {
        parts_.others.push_back(part(join_path(artifact, kIndexerPrefix)));
      }
    }
    for (std::vector<StorePart>* group : {&parts_.spines, &parts_.homes, &parts_.others}) {
      for (StorePart& one : *group) one.manifest = one.manifest.empty() ? manifest : one.manifest;
    }
    return parts_;
  }

  // One folder of several has only a share of the experts, so a spine that uses it brings the rest.
  void from_expert_folder(const std::string& folder) {
    add_homes({folder}, true);
    const std::string around = parent_path(named_path(folder));
    for (const auto& [path, spine] : spines_in(around)) {
      const std::vector<std::string> homes = find_homes(files_, path, spine.keys);
      if (std::ranges::none_of(homes,
                               [&](const std::string& home) { return same_place(home, folder); })) {
        continue;
      }
      parts_.geometry = spine.geometry;
      add_homes(homes, true);
      return;
    }
    take_geometry_from_meta(around);
  }

  void from_store_folder(const std::string& folder) {
    const std::vector<std::pair<std::string, Spine>> spines = spines_in(folder);
    std::vector<std::string> homes;
    if (!spines.empty()) {
      parts_.geometry = spines.front().second.geometry;
      homes = find_homes(files_, spines.front().first, spines.front().second.keys);
    }
    const std::string inner = join_path(folder, kExpertFolder);
    if (is_folder(files_, inner)) homes.insert(homes.begin(), inner);
    if (homes.empty() && options_.homes.empty()) return;
    add_homes(homes, false);
    parts_.folder = folder;

    // A spine that cannot be read still has to be reported.
    for (const std::string& name : sorted_names(files_, folder)) {
      const std::string path = join_path(folder, name.substr(0, name.rfind(kManifestEnding)));
      const bool is_read =
          std::ranges::count(spines, path, &std::pair<std::string, Spine>::first) != 0;
      const bool is_meant = path.ends_with(".gguf") && !name.starts_with('.') &&
                            name.find("spine") != std::string::npos;
      if ((is_read || is_meant) && std::ranges::count(parts_.spines, path, &StorePart::path) == 0) {
        parts_.spines.push_back(part(path));
      }
    }
    for (const auto& [path, spine] : spines) add_indexer(path, spine);
    if (const StorePart indexer = part(join_path(folder, kIndexerPrefix));
        spines.empty() && (!indexer.manifest.empty() || files_.status(indexer.path + ".bin"))) {
      parts_.others.push_back(indexer);
    }
    for (const std::string_view name : {kMetaFolder, kResidentFolder}) {
      const StorePart other = part(join_path(folder, name));
      if (!other.manifest.empty() && files_.status(other.path)) parts_.others.push_back(other);
    }
    take_geometry_from_meta(folder);
  }

  FileSystem& files_;
  const VerifyOptions& options_;
  StoreParts parts_;
};

}  // namespace

std::optional<StoreParts> find_store_parts(FileSystem& files, const std::string& named,
                                           const VerifyOptions& options) {
  return Finder(files, options).find(named);
}

ExpertGeometry geometry_in_config(FileSystem& files, std::string path) {
  if (is_folder(files, path)) path = join_path(path, kConfigName);
  if (!files.status(path)) {
    fail_input("{}: no such file; give --config the model's config.json", path);
  }
  const Json config =
      Json::parse(read_within(kConfigLimit, *files.open(path, Access::kRead), path), path);
  return expert_geometry({config, path});
}

}  // namespace kconv
