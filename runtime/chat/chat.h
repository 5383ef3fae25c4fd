#pragma once

#include "runtime/chat/formats.h"

namespace kconv {

struct ChatOptions {
  const ChatFormat* format = nullptr;  // null to recognise the model's
  std::optional<bool> thinks;          // empty for the model's default
};

// "kimi-k3, kimi-k2, ... or mistral"
std::string chat_format_names();
// A usage error if there is none of this name.
const ChatFormat& find_chat_format(std::string_view name);
// By the model's template or, only if it has none, by its vocabulary. Null if it is not known.
const ChatFormat* recognise_chat_format(const Tokenizer& tokenizer);

// A model's way of chatting. Safe to share between threads.
class Chat {
 public:
  // Refuses a model whose format is unknown. The tokenizer must outlive it.
  explicit Chat(const Tokenizer& tokenizer, const ChatOptions& options = {});

  const ChatFormat& format() const { return *format_; }
  // Asks for the reply to `messages`, of which there must be at least one.
  ChatPrompt prompt(std::span<const Message> messages) const;

 private:
  const Tokenizer& tokenizer_;
  const ChatFormat* format_;
  std::string_view source_;
  std::optional<bool> thinks_;
};

}  // namespace kconv
