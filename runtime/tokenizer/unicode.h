// What tokenizers need of Unicode. Bytes that are not UTF-8 are kept, and belong to no class.
#pragma once

#include <string>
#include <string_view>

namespace kconv {

std::string to_nfc(std::string_view text);

// The bytes of white space at either end.
size_t leading_space_bytes(std::string_view text);
size_t trailing_space_bytes(std::string_view text);

// Whether the character at that end is a letter, mark, digit or underscore.
bool starts_within_word(std::string_view text);
bool ends_within_word(std::string_view text);

}  // namespace kconv
