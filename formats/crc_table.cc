#include "formats/crc_table.h"

#include "formats/digests.h"
#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array<char, 8> kCrcTableMagic{'K', '3', 'S', 'U', 'M', 'S', '1', '\n'};

struct Header {
  std::array<char, 8> magic;
  uint64_t file_bytes;
  uint64_t first_half_bytes;
  uint32_t record_count;
  uint32_t zero;
};

struct Record {
  ExpertId id;
  ExpertCrc crc;
};

static_assert(sizeof(Header) == 32 && sizeof(Record) == 16);

// Zeros if the file is too short.
Header header_of(const File& file) {
  Header header{};
  if (file.status().size_bytes >= sizeof header) {
    file.read(0, writable_bytes(std::span(&header, 1)));
  }
  return header;
}

}  // namespace

ExpertCrc ExpertCrc::of(Bytes image) {
  return {crc32c(image.first(image.size() / 2)), crc32c(image.subspan(image.size() / 2))};
}

bool CrcTable::can_cover(const ExpertGeometry& geometry) {
  return geometry.end_layer <= 128 && geometry.experts_per_layer <= 1024;
}

bool CrcTable::starts_as_table(const File& file) { return header_of(file).magic == kCrcTableMagic; }

CrcTable CrcTable::read(FileSystem& files, const std::string& path) {
  if (!files.status(path)) fail_input("{}: no such checksum table; check the path", path);
  const std::unique_ptr<File> file = files.open(path, Access::kRead);
  const Header header = header_of(*file);
  if (header.magic != kCrcTableMagic || header.first_half_bytes != header.file_bytes / 2 ||
      file->status().size_bytes != sizeof header + header.record_count * sizeof(Record)) {
    fail_input("{}: is truncated or is not a K3SUMS1 table; write it again", path);
  }
  kListLimit.check(header.record_count, path);
  std::vector<Record> records(header.record_count);
  file->read(sizeof header, writable_bytes(std::span(records)));
  CrcTable table{header.file_bytes};
  for (const auto& [id, crc] : records) {
    if (table.records.emplace(id, crc).second) continue;
    fail_input("{}: lists {} twice; write it again", path, id.file_name());
  }
  return table;
}

void CrcTable::write(FileSystem& files, const std::string& path) const {
  Header header{kCrcTableMagic, file_bytes, file_bytes / 2, static_cast<uint32_t>(records.size()),
                0};
  std::vector<Record> list;
  list.reserve(records.size());
  for (const auto& [id, crc] : records) list.push_back({id, crc});
  write_whole(
      files, path,
      std::array<Bytes, 2>{writable_bytes(std::span(&header, 1)), writable_bytes(std::span(list))});
}

}  // namespace kconv
