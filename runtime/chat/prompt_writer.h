#pragma once

#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

struct ChatPrompt {
  std::vector<Token> tokens;
  bool ends_in_reasoning = false;  // the reply starts in the middle of it
};

// Builds a prompt from markers and text. Text cannot become a control token or one of the format's
// markers, however it is spelled and however the vocabulary types them.
class PromptWriter {
 public:
  // Both must outlive it.
  PromptWriter(const Tokenizer& tokenizer, std::span<const std::string_view> markers)
      : tokenizer_(tokenizer), markers_(markers) {}

  const Tokenizer& tokenizer() const { return tokenizer_; }

  PromptWriter& token(Token id);
  // Falls back to text, since small vocabularies have no token for <think>.
  PromptWriter& marker(std::string_view spelling);
  // Neighbouring texts are encoded as one, as they would be in a rendered template.
  PromptWriter& text(std::string_view text);
  // This one is encoded on its own.
  PromptWriter& segment(std::string_view text);
  void end_in_reasoning() { prompt_.ends_in_reasoning = true; }
  ChatPrompt finish();

 private:
  void encode_pending();

  const Tokenizer& tokenizer_;
  std::span<const std::string_view> markers_;
  std::string pending_;
  ChatPrompt prompt_;
};

}  // namespace kconv
