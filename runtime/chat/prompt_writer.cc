#include "runtime/chat/prompt_writer.h"

#include "quant/error.h"

namespace kconv {

bool PromptWriter::is_marker(Token id) const {
  const int32_t type = tokenizer_.vocabulary().types[id];
  return type == kControlToken || type == kUnknownToken || markers_.contains(id);
}

std::vector<Token> PromptWriter::markers_among(std::vector<Token> tokens) const {
  std::erase_if(tokens, [&](Token id) { return !is_marker(id); });
  return tokens;
}

PromptWriter& PromptWriter::marker(std::string_view spelling) {
  const std::optional<Token> id = tokenizer_.find_added(spelling);
  require(id.has_value());
  tokens_.push_back(id.value_or(0));
  return *this;
}

PromptWriter& PromptWriter::text(std::string_view text) {
  const TextPlace place = tokens_.empty() ? TextPlace::kFirst : TextPlace::kAfterToken;
  const std::vector<Token> more =
      tokenizer_.encode(text, [&](Token id) { return !is_marker(id); }, place);
  tokens_.insert(tokens_.end(), more.begin(), more.end());
  return *this;
}

PromptWriter& PromptWriter::rendered(const jinja::Text& text) {
  require(tokens_.empty());
  const std::string_view bytes = text.bytes();
  std::vector<std::pair<size_t, Token>> own;  // each marker of the template's, and its place
  std::vector<Token> meant;
  for (size_t at = 0, end = 0; at < bytes.size(); at = end) {
    end = text.end_of_run(at);
    if (text.is_input(at)) continue;
    for (const Token id : markers_among(tokenizer_.encode(bytes.substr(at, end - at)))) {
      const std::string& spelling = tokenizer_.vocabulary().tokens[id];
      const size_t place = bytes.substr(0, end).find(spelling, at);
      if (place == std::string_view::npos) continue;
      own.emplace_back(place, meant.emplace_back(id));
      at = place + spelling.size();
    }
  }
  // Unless a message spells a marker, the whole is encoded as transformers encodes it.
  tokens_ = tokenizer_.encode(bytes);
  if (markers_among(tokens_) == meant) return *this;
  tokens_.clear();
  size_t start = 0;
  for (const auto& [place, id] : own) {
    this->text(bytes.substr(start, place - start)).tokens_.push_back(id);
    start = place + tokenizer_.vocabulary().tokens[id].size();
  }
  return this->text(bytes.substr(start));
}

}  // namespace kconv
