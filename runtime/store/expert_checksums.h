#pragma once

#include <map>

#include "formats/manifest.h"

namespace kconv {

// The hashes that a store's manifests record of its experts. A store is too large to be read before
// it is used, so each expert is checked as it comes from the disk.
class ExpertChecksums {
 public:
  ExpertChecksums() = default;
  // A home without a manifest may be a copy of the experts that the spine's manifest lists.
  ExpertChecksums(FileSystem& files, std::span<const std::string> homes,
                  const std::string& spine_path);

  // `image` is the plain form of the file at `path`, which is in the home with that index. An input
  // error if a hash is wrong. Thread-safe.
  void check(size_t home, ExpertId id, Bytes image, const std::string& path) const;

 private:
  struct Piece {
    uint64_t offset_bytes;
    uint64_t size_bytes;
    Hash hash;
  };
  using PiecesByExpert = std::multimap<ExpertId, Piece>;

  std::vector<std::string> manifest_of_home_;  // empty for none
  std::map<std::string, PiecesByExpert> by_manifest_;
};

}  // namespace kconv
