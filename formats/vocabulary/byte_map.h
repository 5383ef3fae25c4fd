// Byte-level BPE spells each byte as one printable character.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kconv {

std::string spell_bytes(std::string_view bytes);
// Empty if `spelled` has a character that stands for no byte.
std::optional<std::string> unspell_bytes(std::string_view spelled);

}  // namespace kconv
