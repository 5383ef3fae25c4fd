#include "formats/vocabulary/byte_map.h"

#include <array>
#include <cstdint>

namespace kconv {
namespace {

// Printable Latin-1 stands for itself. The other 68 bytes take U+0100 onward, in order.
constexpr auto kCharacterOfByte = [] {
  std::array<uint16_t, 256> characters{};
  uint16_t next = 0x100;
  for (uint16_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    characters[byte] = is_printable ? byte : next++;
  }
  return characters;
}();

constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 0x100 + 68> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kCharacterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelled;
  for (const char byte : bytes) {
    const uint16_t character = kCharacterOfByte[static_cast<uint8_t>(byte)];
    if (character < 0x80) {
      spelled += static_cast<char>(character);
    } else {
      spelled += static_cast<char>(0xC0 | character >> 6);
      spelled += static_cast<char>(0x80 | (character & 0x3F));
    }
  }
  return spelled;
}

std::optional<std::string> unspell_bytes(std::string_view spelled) {
  std::string bytes;
  for (size_t i = 0; i < spelled.size(); ++i) {
    uint32_t character = static_cast<uint8_t>(spelled[i]);
    if (character >= 0x80) {
      if (character >> 5 != 6 || ++i == spelled.size()) return std::nullopt;
      character = (character & 0x1F) << 6 | (spelled[i] & 0x3F);
    }
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

}  // namespace kconv
