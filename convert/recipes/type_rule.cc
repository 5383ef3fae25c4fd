#include "convert/recipes/type_rule.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <sstream>

#include "convert/recipes/mixes.h"
#include "quant/error.h"

namespace kconv {

TypeRule::TypeRule(std::string text, std::string origin)
    : text_(std::move(text)), origin_(std::move(origin)) {
  const size_t equals = text_.rfind('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == text_.size()) {
    fail_usage("\"{}\" is not a rule; write REGEX=TYPE with no spaces, as in ffn_down=Q6_K", text_);
  }
  type_ = &type_named(std::string_view(text_).substr(equals + 1));
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(
      pcre2_compile(bytes_of(text_).data(), equals, PCRE2_CASELESS, &error, &offset, nullptr),
      pcre2_code_free);
  if (code_ != nullptr) return;
  std::array<uint8_t, 256> cause{};
  const int length = std::max(pcre2_get_error_message(error, cause.data(), cause.size()), 0);
  fail_usage("\"{}\" is not a regular expression: {} at offset {}; correct it",
             text_.substr(0, equals), text_of(Bytes(cause).first(length)), offset);
}

bool TypeRule::matches(std::string_view name) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result =
      pcre2_match(code_.get(), bytes_of(name).data(), name.size(), 0, 0, match.get(), nullptr);
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
    fail_usage("{}: \"{}\" takes too long to match; simplify it", origin_, text_);
  }
  return result >= 0;
}

std::vector<TypeRule> parse_type_rules(std::string text, const std::string& path) {
  // A comment would otherwise run on through a file whose lines end in carriage returns.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::vector<TypeRule> rules;
  std::istringstream lines(text);
  std::string line;
  for (size_t number = 1; std::getline(lines, line); ++number) {
    const std::string origin = fmt::format("{}, line {}", path, number);
    std::istringstream words(line);
    for (std::string word; words >> word && !word.starts_with('#');) {
      try {
        rules.emplace_back(word, origin);
      } catch (const Error& error) {
        fail_usage("{}: {}", origin, error.what());
      }
    }
  }
  if (rules.empty()) fail_usage("{}: has no rules; write one REGEX=TYPE on each line", path);
  return rules;
}

}  // namespace kconv
