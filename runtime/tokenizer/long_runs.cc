#include "runtime/tokenizer/long_runs.h"

#include <algorithm>
#include <array>

namespace kconv {
namespace {

// As Python's str.isspace() has it.
bool is_space(std::string_view character) {
  static constexpr std::array<std::string_view, 8> kOthers{"\u0085", "\u00A0", "\u1680", "\u2028",
                                                           "\u2029", "\u202F", "\u205F", "\u3000"};
  return (character >= "\t" && character <= "\r") || (character >= "\x1C" && character <= " ") ||
         (character >= "\u2000" && character <= "\u200A") ||
         std::ranges::count(kOthers, character) != 0;
}

}  // namespace

std::vector<std::string_view> cut_long_runs(std::string_view text) {
  constexpr size_t kPartCharacters = 400'000;
  constexpr size_t kRunCharacters = 25'000;
  if (text.size() <= kRunCharacters) return {text};
  std::vector<std::string_view> parts;
  size_t start = 0;
  size_t run = 0;
  bool was_space = false;
  for (size_t at = 0, end = 0, count = 0; at < text.size(); at = end, ++count) {
    for (end = at + 1; end < text.size() && (text[end] & 0xC0) == 0x80;) ++end;
    const bool space = is_space(text.substr(at, end - at));
    if (space != was_space) run = 0;
    if (run == kRunCharacters || (count != 0 && count % kPartCharacters == 0)) {
      parts.push_back(text.substr(start, at - start));
      start = at;
      run = 0;
    }
    was_space = space;
    ++run;
  }
  parts.push_back(text.substr(start));
  return parts;
}

}  // namespace kconv
