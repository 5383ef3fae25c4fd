// Protocol Buffers' wire format, as far as tokenizer.model needs it.
// https://protobuf.dev/programming-guides/encoding/
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace kconv {

struct ProtobufField {
  uint64_t number = 0;
  uint64_t value = 0;      // an integer, or the bits of a fixed-width field
  std::string_view bytes;  // a string, or a message
};

// Borrows from `message`. Empty if that is malformed, is cut short, or has more fields than a list
// may have items.
std::optional<std::vector<ProtobufField>> parse_protobuf(std::string_view message);

}  // namespace kconv
