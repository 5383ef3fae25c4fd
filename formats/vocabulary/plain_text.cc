#include "formats/vocabulary/plain_text.h"

#include <algorithm>

#include "formats/json.h"
#include "formats/limits.h"
#include "quant/error.h"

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

std::string with_plain_line_ends(std::string_view text) {
  return replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n");
}

std::string read_plain_text(const InputFile& input) {
  const std::string whole = read_within(kTokenFileLimit, *input.file, input.path);
  std::string_view text = whole;
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  // UTF-16 without a byte-order mark would pass for UTF-8.
  if (!is_utf8(text) || text.find('\0') != std::string_view::npos) {
    fail_input("{}: is not UTF-8 text; save it as UTF-8, or download it again", input.path);
  }
  return with_plain_line_ends(text);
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
