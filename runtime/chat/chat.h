#pragma once

#include "formats/jinja/template.h"
#include "runtime/chat/conversation.h"
#include "runtime/chat/formats.h"

namespace kconv {

struct ChatOptions {
  const ChatFormat* format = nullptr;  // null for the model's own
  std::optional<bool> thinks;          // empty for the model's default
};

// A model's way of chatting. Safe to share between threads.
class Chat {
 public:
  // Refuses a model with no template that can be read. The tokenizer must outlive it.
  explicit Chat(const Tokenizer& tokenizer, const ChatOptions& options = {});

  // Of the format's family, or "jinja" if it is of none that we know.
  std::string_view name() const { return format_ != nullptr ? format_->name : "jinja"; }
  // Asks for the reply to `messages`, of which there must be at least one. A refusal starts with
  // `place`.
  ChatPrompt prompt(std::span<const Message> messages, std::string_view place) const;

 private:
  bool has_tags() const { return format_ != nullptr && format_->source.empty(); }
  jinja::Text render(std::span<const Message> messages, std::optional<bool> thinks,
                     bool asks_for_reply) const;
  // Empty if the template refuses these messages.
  jinja::Text try_out(std::span<const Message> messages, std::optional<bool> thinks,
                      bool asks_for_reply) const;
  void study_template();

  const Tokenizer& tokenizer_;
  const ChatFormat* format_;
  std::optional<bool> thinks_;
  std::optional<jinja::Template> template_;  // empty for Kimi K3's code
  jinja::Variables variables_;
  std::set<Token> markers_;  // as in PromptWriter
  std::optional<Token> end_of_turn_;
};

}  // namespace kconv
