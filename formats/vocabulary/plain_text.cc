#include "formats/vocabulary/plain_text.h"

#include <algorithm>

#include "formats/limits.h"
#include "formats/text_decoder.h"
#include "formats/vocabulary/vocabulary.h"

namespace kconv {
namespace {

std::string_view take_until(char end, std::string_view& text) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

}  // namespace

std::string replace_all(std::string_view text, std::string_view old, std::string_view replacement) {
  std::string replaced;
  for (size_t at = text.find(old); at != std::string_view::npos; at = text.find(old)) {
    replaced.append(text.substr(0, at)).append(replacement);
    text.remove_prefix(at + old.size());
  }
  return replaced.append(text);
}

std::string with_spaces(std::string_view text) { return replace_all(text, kSpaceMark, " "); }

std::string with_plain_line_ends(std::string_view text) {
  return replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n");
}

std::string read_plain_text(const InputFile& input) {
  return decode_text(read_within(kTokenFileLimit, *input.file, input.path), input.path);
}

std::string_view take_line(std::string_view& text) { return take_until('\n', text); }

std::string_view take_word(std::string_view& words) { return take_until(' ', words); }

bool has_word(std::string_view words, std::string_view word) {
  while (!words.empty()) {
    if (take_word(words) == word) return true;
  }
  return false;
}

}  // namespace kconv
