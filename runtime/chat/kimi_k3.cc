// <|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>
// Moonshot defines this format in code, encoding_k3.py, which encodes each segment on its own.
#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace kimi_k3 {
namespace {

constexpr std::string_view kEnd = "<|end_of_msg|>";
constexpr ChatFormat::Tags kTags{"<|open|>", "<|close|>", "<|sep|>"};
constexpr std::array kMarkers{kEnd, kTags.open, kTags.close, kTags.end};

// These words are part of the format that the model was trained on.
constexpr std::string_view kEffortNotice =
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort=max`.";

// Those without a value are left out.
using Attributes = std::initializer_list<std::pair<std::string_view, std::string_view>>;

std::string escape(std::string_view value) {
  std::string text;
  for (const char& c : value) {
    text += c == '&' ? "&amp;" : (c == '"' ? "&quot;" : std::string_view(&c, 1));
  }
  return text;
}

PromptWriter& open(PromptWriter& out, std::string_view tag, Attributes attributes = {}) {
  out.marker(kTags.open).segment(tag);
  for (const auto& [key, value] : attributes) {
    if (value.empty()) continue;
    out.segment(" " + std::string(key)).segment("=\"").segment(escape(value)).segment("\"");
  }
  return out.marker(kTags.end);
}

PromptWriter& close(PromptWriter& out, std::string_view tag) {
  return out.marker(kTags.close).segment(tag).marker(kTags.end);
}

PromptWriter& element(PromptWriter& out, std::string_view tag, std::string_view body,
                      Attributes attributes = {}) {
  return close(open(out, tag, attributes).segment(body), tag);
}

void write(const Conversation& conversation, PromptWriter& out) {
  const bool thinks = conversation.thinks.value_or(true);
  if (thinks) {
    element(out, "message", kEffortNotice, {{"role", kSystemRole}, {"type", "thinking-effort"}});
    out.marker(kEnd);
  }
  for (const Message& message : conversation.messages) {
    open(out, "message", {{"role", message.role}, {"name", message.name}});
    if (message.role == kAssistantRole) {
      if (thinks) element(out, "think", trim(message.reasoning).empty() ? "" : message.reasoning);
      element(out, "response", message.content);
    } else {
      out.segment(message.content);
    }
    close(out, "message").marker(kEnd);
  }
  open(out, "message", {{"role", kAssistantRole}});
  open(out, thinks ? "think" : "response");
  if (thinks) out.end_in_reasoning();
}

bool always(std::string_view) { return true; }

}  // namespace
}  // namespace kimi_k3

constinit const ChatFormat kKimiK3Format{"kimi-k3",      kimi_k3::kMarkers, kimi_k3::kEnd,
                                         kimi_k3::write, kimi_k3::always,   kimi_k3::kTags};

}  // namespace kconv
