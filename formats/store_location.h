// Finds the other parts of an expert store from one of them, also after the store was moved.
#pragma once

#include "formats/manifest.h"
#include "formats/spine.h"

namespace kconv {

// A symbolic link has its records beside what it leads to, so that every name finds them.
std::string own_manifest_path(FileSystem& files, const std::string& part);

// The manifest that answers for a part of a store: its own, the one that it links to, or that of
// the folder around it. So far only its journal may exist. Empty if there is none.
std::optional<std::string> find_manifest(FileSystem& files, const std::string& part);

struct FoundManifest {
  std::string path;
  ManifestHead head;
};

// For callers that can do without, and so empty also if it is damaged.
std::optional<FoundManifest> read_manifest_of(FileSystem& files, const std::string& part);

// Where the artifact of a manifest in its usual place, or in one that the user chose, now is.
std::string artifact_of(FileSystem& files, const std::string& manifest_path,
                        const ManifestHead& head);
std::vector<std::string> homes_of(const std::string& artifact, const ManifestHead& head);

bool holds_experts(FileSystem& files, const std::string& folder);

// A spine's expert folders, from its store's manifest or else from its keys. One that cannot be
// found is given as it is recorded.
std::vector<std::string> find_homes(FileSystem& files, const std::string& spine_path,
                                    const StoreKeys& keys);

// Whether `home` links to a manifest that has been written again without it, and so holds the
// experts of before.
bool was_left_out(FileSystem& files, const std::string& home, const std::string& artifact,
                  const ManifestHead& head);

// The norms before each attention and the head, which every spine has in F32.
bool is_hashed_norm(std::string_view name);
// `norms` has their values, by name.
Hash hash_of_norms(const std::map<std::string, std::vector<float>>& norms);
// Whether experts of that origin come from a checkpoint with other norms than the spine's.
bool has_other_norms(const GgufModel& spine, const Origin& origin);

// Whether the first manifest gives any piece of an expert other bytes than the second does. An
// origin cannot tell that, since its samples miss a fine-tune of a few experts.
bool records_other_bytes(FileSystem& files, const std::string& part, const std::string& whole);

}  // namespace kconv
