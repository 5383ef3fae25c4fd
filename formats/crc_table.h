// ds4's table of expert checksums. See docs/expert-store.md.
#pragma once

#include <map>

#include "formats/expert_store.h"
#include "formats/io/file_system.h"

namespace kconv {

// The CRC32C of each half of a plain expert file.
struct ExpertCrc {
  uint32_t first_half = 0;
  uint32_t second_half = 0;

  static ExpertCrc of(Bytes image);
  bool operator==(const ExpertCrc&) const = default;
};

struct CrcTable {
  uint64_t file_bytes;
  std::map<ExpertId, ExpertCrc> records;

  // Whether ds4 would take a table of all these experts.
  static bool can_cover(const ExpertGeometry& geometry);
  static bool starts_as_table(const File& file);
  static CrcTable read(FileSystem& files, const std::string& path);
  void write(FileSystem& files, const std::string& path) const;
};

}  // namespace kconv
