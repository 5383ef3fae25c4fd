#include "formats/shell_word.h"

#include <algorithm>
#include <cctype>
#include <cstdint>

namespace kconv {

std::string shell_word(std::string_view text) {
  const auto is_plain = [](uint8_t c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+./@:,").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

}  // namespace kconv
