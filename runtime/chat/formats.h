// The ways of laying out a conversation. A new one is a file and a row in kChatFormats.
#pragma once

#include <array>

#include "runtime/chat/conversation.h"
#include "runtime/chat/prompt_writer.h"

namespace kconv {

struct ChatFormat {
  std::string_view name;
  // The tokens that it cannot do without. A template that has the first is of this format.
  std::span<const std::string_view> markers;
  std::string_view end_of_turn;
  // Writes the messages and the start of the assistant's reply.
  void (*write)(const Conversation& conversation, PromptWriter& out);
  // Whether the model with this template can be told to think or not to. Null for never.
  bool (*has_thinking_switch)(std::string_view source) = nullptr;
  // Set where a reply is divided by tags, as in <|open|>response<|sep|>, instead of by <think>.
  struct Tags {
    std::string_view open, close, end;
  } tags;
  // A template with one of these has the markers too, but puts something else between them.
  std::span<const std::string_view> signs_of_others;
  // Set where the markers do not tell it from other formats. It is looked for in the template or,
  // if there is none, among the tokens.
  std::string_view sign;
};

extern const ChatFormat kChatMlFormat;
extern const ChatFormat kDeepSeekFormat;
extern const ChatFormat kKimiK2Format;
extern const ChatFormat kKimiK3Format;
extern const ChatFormat kLlama3Format;
extern const ChatFormat kMistralFormat;
extern const ChatFormat kQwen3Format;

// The first that fits is taken. ChatML precedes Llama 3, since fine-tunes add its markers to that
// vocabulary in order to use them.
inline constexpr std::array kChatFormats{&kKimiK3Format, &kKimiK2Format, &kDeepSeekFormat,
                                         &kChatMlFormat, &kQwen3Format,  &kLlama3Format,
                                         &kMistralFormat};

}  // namespace kconv
