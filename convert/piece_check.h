// Hashes an artifact's pieces again, and compares them with its manifest.
#pragma once

#include "convert/lanes.h"
#include "formats/manifest.h"

namespace kconv {

using DamageReport = std::function<void(const std::string& path, const ManifestPiece&)>;

// Reads the files of `head` that are `readable`, below `root`, and reports the pieces that differ,
// in order. Each lane holds one piece.
void find_damaged_pieces(FileSystem& files, const std::string& root, const ManifestHead& head,
                         ManifestReader& manifest, const std::vector<bool>& readable, size_t lanes,
                         const Supervision& supervision, const DamageReport& report);

}  // namespace kconv
