#include "convert/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "quant/bytes.h"

namespace kconv {

Regex::Regex(std::string_view pattern, Mode mode) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(bytes_of(pattern).data(), pattern.size(),
                            mode == Mode::kAtStart ? PCRE2_ANCHORED : PCRE2_CASELESS, &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (code_ != nullptr) return;
  std::array<uint8_t, 256> cause{};
  const int length = std::max(pcre2_get_error_message(error, cause.data(), cause.size()), 0);
  fault_ = fmt::format("{} at offset {}", text_of(Bytes(cause).first(length)), offset);
}

std::optional<bool> Regex::matches(std::string_view name) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result =
      pcre2_match(code_.get(), bytes_of(name).data(), name.size(), 0, 0, match.get(), nullptr);
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) return std::nullopt;
  return result >= 0;
}

}  // namespace kconv
