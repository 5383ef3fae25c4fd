#include "formats/vocabulary/protobuf.h"

#include <cstring>

#include "formats/limits.h"

namespace kconv {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

bool take_varint(std::string_view& rest, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

bool take_field(std::string_view& rest, ProtobufField& field) {
  uint64_t tag = 0;
  if (!take_varint(rest, tag) || tag >> 3 == 0) return false;
  field.number = tag >> 3;
  const uint64_t type = tag & 7;
  if (type == kVarint) return take_varint(rest, field.value);
  uint64_t size = type == kFixed64 ? 8 : 4;
  const bool is_fixed = type == kFixed64 || type == kFixed32;
  if (!is_fixed && (type != kDelimited || !take_varint(rest, size))) return false;
  if (size > rest.size()) return false;
  if (is_fixed) {
    std::memcpy(&field.value, rest.data(), size);
  } else {
    field.bytes = rest.substr(0, size);
  }
  rest.remove_prefix(size);
  return true;
}

}  // namespace

std::optional<std::vector<ProtobufField>> parse_protobuf(std::string_view message) {
  std::vector<ProtobufField> fields;
  while (!message.empty()) {
    if (fields.size() == kListLimit.most || !take_field(message, fields.emplace_back())) {
      return std::nullopt;
    }
  }
  return fields;
}

}  // namespace kconv
