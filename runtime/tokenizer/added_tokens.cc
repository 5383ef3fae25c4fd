#include "runtime/tokenizer/added_tokens.h"

#include <algorithm>

#include "runtime/tokenizer/unicode.h"

namespace kconv {

void AddedTokens::add(Token id, std::string spelling, const TokenRules& rules) {
  std::vector<Entry>& entries = by_first_byte_[static_cast<uint8_t>(spelling.front())];
  const auto shorter = std::ranges::partition_point(
      entries, [&](const Entry& entry) { return entry.spelling.size() >= spelling.size(); });
  entries.insert(shorter, {id, std::move(spelling), rules});
}

std::vector<AddedTokens::Part> AddedTokens::split(std::string_view text,
                                                  const TokenFilter& accepts) const {
  std::vector<Part> parts;
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const std::vector<Entry>& entries = by_first_byte_[static_cast<uint8_t>(text[at])];
    const auto found = std::ranges::find_if(entries, [&](const Entry& entry) {
      return text.substr(at).starts_with(entry.spelling) && accepts(entry.id);
    });
    if (found == entries.end()) {
      ++at;
      continue;
    }
    std::string_view before = text.substr(start, at - start);
    const bool follows_word = found->rules.single_word && ends_within_word(text.substr(0, at));
    at += found->spelling.size();
    if (follows_word || (found->rules.single_word && starts_within_word(text.substr(at)))) continue;
    if (found->rules.lstrip) before.remove_suffix(trailing_space_bytes(before));
    if (found->rules.rstrip) at += leading_space_bytes(text.substr(at));
    parts.push_back({before, found->id});
    start = at;
  }
  parts.push_back({text.substr(start)});
  return parts;
}

}  // namespace kconv
