#include "runtime/store/expert_checksums.h"

#include "convert/executor/source_manifest.h"
#include "formats/io/path.h"
#include "formats/store_location.h"

namespace kconv {

ExpertChecksums::ExpertChecksums(FileSystem& files, std::span<const std::string> homes,
                                 const std::string& spine_path) {
  const std::string of_spine = find_manifest(files, spine_path).value_or("");
  for (const std::string& home : homes) {
    const std::string path = find_manifest(files, home).value_or(of_spine);
    manifest_of_home_.push_back(path);
    const auto [entry, is_new] = by_manifest_.try_emplace(path);
    if (!is_new || path.empty() || !files.status(path)) continue;
    PiecesByExpert& pieces = entry->second;
    ManifestReader reader(files, path);
    reader.for_each_piece([&](const ManifestPiece& piece) {
      if (const auto id = ExpertId::parse(file_name(reader.head().files[piece.file].path))) {
        pieces.emplace(*id, Piece{piece.offset_bytes, piece.size_bytes, piece.digest.output});
      }
    });
  }
}

void ExpertChecksums::check(size_t home, ExpertId id, Bytes image, const std::string& path) const {
  if (manifest_of_home_.empty()) return;
  const std::string& manifest = manifest_of_home_[home];
  for (auto [at, end] = by_manifest_.at(manifest).equal_range(id); at != end; ++at) {
    const Piece& piece = at->second;
    if (piece.offset_bytes + piece.size_bytes > image.size() ||
        hash_of(image.subspan(piece.offset_bytes, piece.size_bytes)) != piece.hash) {
      refuse_wrong_checksum(path, "its weights", manifest);
    }
  }
}

}  // namespace kconv
