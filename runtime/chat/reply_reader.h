#pragma once

#include "runtime/chat/conversation.h"
#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

// Tells a reply's reasoning from its answer, token by token, and drops the markup around them.
class ReplyReader {
 public:
  // The tokenizer must outlive it.
  ReplyReader(const Tokenizer& tokenizer, const ReplyMarkup& markup);

  // The bytes that the token adds, to the part that is_reasoning() then names.
  std::string_view read(Token token) { return tag_end_ ? read_tagged(token) : read_plain(token); }
  bool is_reasoning() const { return is_reasoning_; }

 private:
  std::string_view read_plain(Token token);
  std::string_view read_tagged(Token token);

  const Tokenizer& tokenizer_;
  std::optional<Token> open_;
  std::optional<Token> close_;
  std::optional<Token> tag_end_;
  bool is_reasoning_;
  bool has_reasoned_ = false;
  bool has_answered_ = false;
  std::optional<std::string> tag_;  // while within one; a closing tag starts with a slash
};

}  // namespace kconv
