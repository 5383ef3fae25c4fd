#include "runtime/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "formats/vocabulary/plain_text.h"
#include "quant/bytes.h"
#include "quant/error.h"

namespace kconv {

Pattern::Pattern(std::string_view written) {
  // PCRE2's \s also takes U+180E, which has not been white space since Unicode 6.3.
  std::string expression = replace_all(written, R"(\s)", R"(\p{White_Space})");
  expression = replace_all(expression, R"(\S)", R"(\P{White_Space})");
  // New emoji come into use sooner than a PCRE2 that knows them, and these are their places.
  expression =
      replace_all(expression, R"(\p{S}])", R"(\p{S}\x{1F6D8}-\x{1F6DC}\x{1FA70}-\x{1FAFF}])");
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  code_.reset(pcre2_compile(bytes_of(expression).data(), expression.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF, &error, &error_offset,
                            nullptr),
              pcre2_code_free);
  require(code_ != nullptr);
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // the interpreter serves where this fails
}

std::vector<std::string_view> Pattern::matches(std::string_view text) const {
  std::vector<std::string_view> found;
  cut(text, false, found);
  return found;
}

void Pattern::cut(std::string_view text, bool keeps_gaps,
                  std::vector<std::string_view>& pieces) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  size_t at = 0;
  while (at < text.size()) {
    const auto find = [&](uint32_t flags) {
      return pcre2_match(code_.get(), bytes_of(text).data(), text.size(), at,
                         flags | PCRE2_NOTEMPTY, match.get(), nullptr);
    };
    int result = find(0);
    // A very long word overflows the compiled matcher's stack. The interpreter uses the heap.
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = find(PCRE2_NO_JIT);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail_input("the text has a word too long to tokenize; break it with spaces");
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    if (keeps_gaps && bounds[0] > at) pieces.push_back(text.substr(at, bounds[0] - at));
    pieces.push_back(text.substr(bounds[0], bounds[1] - bounds[0]));
    at = bounds[1];
  }
  if (keeps_gaps && at < text.size()) pieces.push_back(text.substr(at));
}

}  // namespace kconv
