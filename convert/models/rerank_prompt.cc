#include "convert/models/rerank_prompt.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "convert/text.h"

namespace kconv {
namespace {

constexpr std::string_view kJinjaSpaces = " \t\n";

// With no white space outside its strings, and with double quotes.
std::string squeezed(std::string_view code) {
  std::string result;
  char quote = 0;
  for (const char c : code) {
    const bool is_quote = quote == 0 ? c == '"' || c == '\'' : c == quote;
    if (is_quote) quote = quote == 0 ? c : '\0';
    if (quote != 0 || kJinjaSpaces.find(c) == std::string_view::npos) result += is_quote ? '"' : c;
  }
  return result;
}

// `known` has the value of each expression and variable.
std::optional<std::string> value_of_expression(const std::string& code,
                                               const std::map<std::string, std::string>& known) {
  constexpr std::string_view kDefault = "|default(\"";
  const size_t filter = code.find(kDefault);
  const auto found = known.find(code.substr(0, filter));
  if (found == known.end()) return std::nullopt;
  if (filter == std::string::npos) return found->second;
  const std::string fallback = stem_of(code.substr(filter + kDefault.size()), "\")");
  if (fallback.empty() || fallback.find_first_of("\"\\") != std::string::npos) return std::nullopt;
  return found->second.empty() ? fallback : found->second;
}

}  // namespace

std::string qwen_rerank_prompt(std::string_view instruction) {
  return fmt::format(
      "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
      "and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
      "<|im_start|>user\n<Instruct>: {}\n<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
      "<|im_start|>assistant\n<think>\n\n</think>\n\n",
      instruction.empty()
          ? "Given a web search query, retrieve relevant passages that answer the query"
          : instruction);
}

std::optional<std::string> rerank_prompt_of(std::string_view source, std::string_view instruction) {
  std::map<std::string, std::string> known;
  for (const auto& [role, content] : std::map<std::string_view, std::string_view>{
           {"system", instruction}, {"query", "{query}"}, {"document", "{document}"}}) {
    const std::string chosen = fmt::format(R"(messages|selectattr("role","eq","{}"))", role);
    known[chosen + R"(|map(attribute="content")|first)"] = content;
    known["(" + chosen + "|first).content"] = content;
  }
  // Jinja drops a last line break, and a "-" in a tag takes the white space beside it.
  if (source.ends_with('\n')) source.remove_suffix(1);
  std::string prompt;
  while (true) {
    const size_t start = source.find('{');
    std::string_view text = source.substr(0, start);
    if (start == std::string_view::npos) {
      prompt += text;
      break;
    }
    source.remove_prefix(start);
    const bool is_set = source.starts_with("{%- set ");
    const size_t end = source.find(is_set ? "-%}" : "}}");
    if (end == std::string_view::npos || !(is_set || source.starts_with("{{"))) return std::nullopt;
    const size_t code_start = is_set ? 8 : 2;
    const std::string code = squeezed(source.substr(code_start, end - code_start));
    const size_t equals = is_set ? code.find('=') : std::string::npos;
    const std::optional<std::string> value = value_of_expression(code.substr(equals + 1), known);
    if (!value) return std::nullopt;
    source.remove_prefix(end + (is_set ? 3 : 2));
    if (is_set) {
      known[code.substr(0, equals)] = *value;
      prompt += text.substr(0, text.find_last_not_of(kJinjaSpaces) + 1);
      source.remove_prefix(std::min(source.find_first_not_of(kJinjaSpaces), source.size()));
    } else {
      prompt.append(text).append(*value);
    }
  }
  if (!contains(prompt, "{query}") || !contains(prompt, "{document}")) return std::nullopt;
  return prompt;
}

}  // namespace kconv
