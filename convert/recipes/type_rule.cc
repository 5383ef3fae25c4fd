#include "convert/recipes/type_rule.h"

#include <algorithm>
#include <sstream>

#include "convert/recipes/mixes.h"
#include "quant/error.h"

namespace kconv {

TypeRule::TypeRule(std::string text, std::string origin, bool is_of_recipe)
    : text_(std::move(text)), origin_(std::move(origin)), is_of_recipe_(is_of_recipe) {
  const size_t equals = text_.rfind('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == text_.size()) {
    fail_usage("\"{}\" is not a rule; write REGEX=TYPE with no spaces, as in ffn_down=Q6_K", text_);
  }
  type_ = &type_named(std::string_view(text_).substr(equals + 1));
  regex_ = {text_.substr(0, equals), Regex::Mode::kAnywhereInEitherCase};
  if (regex_.fault().empty()) return;
  fail_usage("\"{}\" is not a regular expression: {}; correct it", text_.substr(0, equals),
             regex_.fault());
}

bool TypeRule::matches(std::string_view name) const {
  const std::optional<bool> result = regex_.matches(name);
  if (!result) fail_usage("{}: \"{}\" takes too long to match; simplify it", origin_, text_);
  return *result;
}

std::vector<TypeRule> parse_type_rules(const std::string& text, const std::string& path) {
  std::vector<TypeRule> rules;
  std::istringstream lines(text);
  std::string line;
  for (size_t number = 1; std::getline(lines, line); ++number) {
    const std::string origin = fmt::format("{}, line {}", path, number);
    std::istringstream words(line);
    for (std::string word; words >> word && !word.starts_with('#');) {
      try {
        rules.emplace_back(word, origin, true);
      } catch (const Error& error) {
        fail_usage("{}: {}", origin, error.what());
      }
    }
  }
  if (rules.empty()) fail_usage("{}: has no rules; write one REGEX=TYPE on each line", path);
  return rules;
}

}  // namespace kconv
