// Reads expert files whole, and compares them with a manifest and a checksum table in one pass.
#pragma once

#include "formats/crc_table.h"
#include "formats/manifest.h"
#include "verify/verify.h"

namespace kconv {

// For each expert, the pieces that a manifest records, if any.
using ExpertPieces = std::vector<std::vector<ManifestPiece>>;
ExpertPieces read_expert_pieces(FileSystem& files, const std::string& manifest,
                                const ExpertGeometry& geometry);

// A file whose size is right.
struct ExpertCopy {
  size_t expert;
  const std::string* home;
  uint64_t size_bytes;
  std::span<const ManifestPiece> pieces;  // may be empty
};

// `table` may be null. Returns the table of what was read, if the options ask for one.
CrcTable check_expert_contents(FileSystem& files, const ExpertGeometry& geometry,
                               std::span<const ExpertCopy> copies, const CrcTable* table,
                               const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
