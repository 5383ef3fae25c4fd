#pragma once

#include "formats/jinja/text.h"
#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

// Builds a prompt from markers and text. Text cannot become a control token or one of the format's
// markers, however it is spelled and however the vocabulary types them.
class PromptWriter {
 public:
  // Both must outlive it. `markers` need hold only those that are not control tokens.
  PromptWriter(const Tokenizer& tokenizer, const std::set<Token>& markers)
      : tokenizer_(tokenizer), markers_(markers) {}

  // Which the vocabulary has.
  PromptWriter& marker(std::string_view spelling);
  // It is encoded on its own.
  PromptWriter& text(std::string_view text);
  // A template's output, in which only the template's own text can be a marker.
  PromptWriter& rendered(const jinja::Text& text);
  const std::vector<Token>& tokens() const { return tokens_; }

 private:
  bool is_marker(Token id) const;
  std::vector<Token> markers_among(std::vector<Token> tokens) const;

  const Tokenizer& tokenizer_;
  const std::set<Token>& markers_;
  std::vector<Token> tokens_;
};

}  // namespace kconv
