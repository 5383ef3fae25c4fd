// Whether a spine is Kimi K3.1's, and what its indexer keeps. No key of the spine says either.
#pragma once

#include "formats/io/file_system.h"
#include "formats/spine.h"

namespace kconv {

// Of the indexer that would be beside the spine.
std::string indexer_prefix_for(const std::string& spine_path);

// Goes by the spine's manifest, and failing that by its name and its file's name. Empty if none of
// them says, since people keep K3's spine and K3.1's beside one indexer.
std::optional<bool> is_of_k31(FileSystem& files, const std::string& spine_path, const Spine& spine);

// Failing those, whether an indexer's file, meta/ or the experts' manifest is K3.1's.
bool may_be_of_k31(FileSystem& files, const std::string& spine_path, const Spine& spine);

// How many positions the indexer keeps: from `prefix`.json, or else from the config in the spine's
// manifest or in meta/. Empty if none has it. The JSON file joins `inputs`.
std::optional<uint64_t> find_indexer_top_k(FileSystem& files, const std::string& spine_path,
                                           const std::string& prefix, InputFiles& inputs);

}  // namespace kconv
