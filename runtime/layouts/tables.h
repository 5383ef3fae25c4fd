// What the block layouts look up, in a form that can be copied to a device.
#pragma once

#include <array>
#include <tuple>

#include "quant/codec.h"

namespace kconv {

consteval uint32_t id_of(std::string_view name) { return codec_named(name).gguf_id; }

// Sixteen bytes. The fixed ones are functions, since device code cannot read a host's constants.
using ByteTable = std::array<uint32_t, 4>;

constexpr ByteTable byte_table(const std::array<uint8_t, 16>& bytes) {
  ByteTable table{};
  for (size_t i = 0; i < bytes.size(); ++i) table[i / 4] |= uint32_t{bytes[i]} << 8 * (i % 4);
  return table;
}

// The levels of IQ4_NL and IQ4_XS, plus 128.
constexpr ByteTable iq4_codes() {
  constexpr ByteTable kTable =
      byte_table({1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241});
  return kTable;
}

// Twice the E2M1 values, plus 12.
constexpr ByteTable fp4_codes() {
  constexpr ByteTable kTable =
      byte_table({12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0});
  return kTable;
}

// A codebook with a word for each entry, so that one load fetches it. Byte k has the number of
// weight k's level, and in its high nibble that of weight k + 4.
struct WordCodebook {
  alignas(16) ByteTable levels;
  std::array<uint32_t, 2048> entries;
};

// Null for a type that has none. IQ1's levels are times 8, plus 8.
const WordCodebook* word_codebook(const Codec& codec);

}  // namespace kconv
