// ChatML with reasoning, which is kept only in the replies to the last question. Of Qwen3's
// hybrids, which think unless told not to, and of its later Instruct and Thinking models.
#include <algorithm>

#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace qwen3 {
namespace {

constexpr std::string_view kStart = "<|im_start|>";
constexpr std::string_view kEnd = "<|im_end|>";
constexpr std::array kMarkers{kStart, kEnd};
// Qwen3.5 and other makers' templates grew out of this one.
constexpr std::array<std::string_view, 3> kSignsOfOthers{"render_content", "bos_token", "|trim"};

bool has_switch(std::string_view source) {
  return source.empty() || source.find("enable_thinking") != std::string_view::npos;
}

// Publishers edit the template to turn it off.
bool thinks_unasked(const Conversation& conversation) {
  if (conversation.source_has("set enable_thinking = false") ||
      conversation.source_has("set enable_thinking = False") ||
      conversation.source_has("enable_thinking is not defined or")) {
    return false;
  }
  return has_switch(conversation.source) || !conversation.source_has(R"(<think>\n\n</think>)");
}

std::string_view after_breaks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of('\n'), text.size()));
}

bool is_question(const Message& message) {
  return message.role == kUserRole && !(message.content.starts_with("<tool_response>") &&
                                        message.content.ends_with("</tool_response>"));
}

void write_thought(std::string_view thought, PromptWriter& out) {
  thought = after_breaks(thought.substr(0, thought.find_last_not_of('\n') + 1));
  out.marker(kThinkStart).text("\n").text(thought).text("\n").marker(kThinkEnd).text("\n\n");
}

void write_reply(const Message& message, bool is_current, bool is_last, PromptWriter& out) {
  std::string_view content = message.content;
  std::string_view thought = message.reasoning;
  if (const size_t end = content.find(kThinkEnd);
      thought.empty() && end != std::string_view::npos) {
    thought = content.substr(0, end);
    const size_t start = thought.rfind(kThinkStart);
    if (start != std::string_view::npos) thought.remove_prefix(start + kThinkStart.size());
    thought = after_breaks(thought);
    content = after_breaks(without_reasoning(content));
  }
  if (is_current && (is_last || !thought.empty())) {
    write_thought(thought, out);
    content = after_breaks(content);
  }
  out.text(content);
}

void write(const Conversation& conversation, PromptWriter& out) {
  const std::span<const Message> messages = conversation.messages;
  size_t question = messages.size() - 1;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (is_question(messages[i])) question = i;
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    out.marker(kStart).text(messages[i].role).text("\n");
    if (messages[i].role == kAssistantRole) {
      write_reply(messages[i], i > question, i + 1 == messages.size(), out);
    } else {
      out.text(messages[i].content);
    }
    out.marker(kEnd).text("\n");
  }

  out.marker(kStart).text("assistant\n");
  if (!conversation.thinks.value_or(thinks_unasked(conversation))) {
    write_thought("", out);
  } else if (conversation.source_has(R"(<|im_start|>assistant\n<think>\n)")) {
    out.marker(kThinkStart).text("\n").end_in_reasoning();
  }
}

}  // namespace
}  // namespace qwen3

constinit const ChatFormat kQwen3Format{.name = "qwen3",
                                        .markers = qwen3::kMarkers,
                                        .end_of_turn = qwen3::kEnd,
                                        .write = qwen3::write,
                                        .has_thinking_switch = qwen3::has_switch,
                                        .signs_of_others = qwen3::kSignsOfOthers,
                                        .sign = "ns.multi_step_tool"};

}  // namespace kconv
