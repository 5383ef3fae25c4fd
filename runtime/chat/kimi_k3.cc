#include "runtime/chat/kimi_k3.h"

namespace kconv::kimi_k3 {
namespace {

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
  out.marker(kOpen).text(tag);
  for (const auto& [key, value] : attributes) {
    if (value.empty()) continue;
    out.text(" " + std::string(key)).text("=\"").text(escape(value)).text("\"");
  }
  return out.marker(kSeparator);
}

PromptWriter& close(PromptWriter& out, std::string_view tag) {
  return out.marker(kClose).text(tag).marker(kSeparator);
}

PromptWriter& element(PromptWriter& out, std::string_view tag, std::string_view body,
                      Attributes attributes = {}) {
  return close(open(out, tag, attributes).text(body), tag);
}

}  // namespace

void write_prompt(std::span<const Message> messages, bool thinks, PromptWriter& out) {
  if (thinks) {
    element(out, "message", kEffortNotice, {{"role", kSystemRole}, {"type", "thinking-effort"}});
    out.marker(kEnd);
  }
  for (const Message& message : messages) {
    open(out, "message", {{"role", message.role}, {"name", message.name}});
    if (message.role == kAssistantRole) {
      const bool has_reasoned = jinja::Text(message.reasoning).stripped(true, true).size() != 0;
      if (thinks) element(out, "think", has_reasoned ? message.reasoning : "");
      element(out, "response", message.content);
    } else {
      out.text(message.content);
    }
    close(out, "message").marker(kEnd);
  }
  open(out, "message", {{"role", kAssistantRole}});
  open(out, thinks ? "think" : "response");
}

}  // namespace kconv::kimi_k3
