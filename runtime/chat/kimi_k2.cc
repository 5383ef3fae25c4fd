// <|im_user|>user<|im_middle|>Hi<|im_end|>, of K2-Instruct, K2-Thinking and K2.5.
#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace kimi_k2 {
namespace {

constexpr std::string_view kMiddle = "<|im_middle|>";
constexpr std::string_view kSystem = "<|im_system|>";
constexpr std::string_view kUser = "<|im_user|>";
constexpr std::string_view kAssistant = "<|im_assistant|>";
constexpr std::string_view kEnd = "<|im_end|>";
constexpr std::array kMarkers{kMiddle, kSystem, kUser, kAssistant, kEnd};

// K2.5's prompt opens the thought. K2-Thinking always opens its own.
bool has_switch(std::string_view source) {
  return source.find("thinking is defined") != std::string_view::npos;
}

void write_default_system(const Conversation& conversation, PromptWriter& out) {
  const auto system = find_literal(conversation.source, "<|im_system|>system<|im_middle|>", kEnd);
  if (!system) return;
  out.marker(kSystem).text(kSystemRole).marker(kMiddle).text(*system).marker(kEnd);
  // K2-Instruct's template lacks a "-" here, and so lets a line break through.
  if (conversation.source_has(*system + "<|im_end|>\n  {% endif")) out.text("\n");
}

void write(const Conversation& conversation, PromptWriter& out) {
  const bool takes_names = conversation.source_has("role_name");
  const bool marks_thoughts = conversation.source.empty()
                                  ? out.tokenizer().find_added(kThinkStart).has_value()
                                  : conversation.source_has("<think></think>");
  if (!conversation.starts_with_system()) write_default_system(conversation, out);
  for (const Message& message : conversation.messages) {
    const bool is_reply = message.role == kAssistantRole;
    out.marker(is_reply ? kAssistant : (message.role == kUserRole ? kUser : kSystem));
    out.text(takes_names && !message.name.empty() ? message.name : message.role).marker(kMiddle);
    if (is_reply && marks_thoughts) out.marker(kThinkStart).marker(kThinkEnd);
    out.text(message.content).marker(kEnd);
  }

  out.marker(kAssistant).text(kAssistantRole).marker(kMiddle);
  if (!has_switch(conversation.source)) return;
  out.marker(kThinkStart);
  if (conversation.thinks.value_or(true)) {
    out.end_in_reasoning();
  } else {
    out.marker(kThinkEnd);
  }
}

}  // namespace
}  // namespace kimi_k2

constinit const ChatFormat kKimiK2Format{"kimi-k2", kimi_k2::kMarkers, kimi_k2::kEnd,
                                         kimi_k2::write, kimi_k2::has_switch};

}  // namespace kconv
