#include "runtime/chat/prompt_writer.h"

#include <algorithm>

namespace kconv {

void PromptWriter::encode_pending() {
  const Vocabulary& vocabulary = tokenizer_.vocabulary();
  const auto accepts = [&](Token id) {
    return vocabulary.types[id] == kUserDefinedToken &&
           std::ranges::count(markers_, vocabulary.tokens[id]) == 0;
  };
  const TextPlace place = prompt_.tokens.empty() ? TextPlace::kFirst : TextPlace::kAfterToken;
  const std::vector<Token> tokens = tokenizer_.encode(pending_, accepts, place);
  prompt_.tokens.insert(prompt_.tokens.end(), tokens.begin(), tokens.end());
  pending_.clear();
}

PromptWriter& PromptWriter::token(Token id) {
  encode_pending();
  prompt_.tokens.push_back(id);
  return *this;
}

PromptWriter& PromptWriter::marker(std::string_view spelling) {
  const std::optional<Token> id = tokenizer_.find_added(spelling);
  return id ? token(*id) : text(spelling);
}

PromptWriter& PromptWriter::text(std::string_view text) {
  pending_ += text;
  return *this;
}

PromptWriter& PromptWriter::segment(std::string_view text) {
  encode_pending();
  pending_ = text;
  encode_pending();
  return *this;
}

ChatPrompt PromptWriter::finish() {
  encode_pending();
  return std::move(prompt_);
}

}  // namespace kconv
