// <｜User｜>Hi<｜Assistant｜>Hello<｜end▁of▁sentence｜>, of V3, R1, and from V3.1 on the hybrids,
// which think only when told to.
#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace deepseek {
namespace {

constexpr std::string_view kUser = "<｜User｜>";
constexpr std::string_view kAssistant = "<｜Assistant｜>";
constexpr std::string_view kBegin = "<｜begin▁of▁sentence｜>";
constexpr std::string_view kEnd = "<｜end▁of▁sentence｜>";
constexpr std::array kMarkers{kUser, kAssistant, kBegin, kEnd};
// V4.1, which has a turn for the system.
constexpr std::array<std::string_view, 1> kSignsOfOthers{"<｜System｜>"};

bool is_hybrid(std::string_view source) {
  return source.find("not thinking is defined") != std::string_view::npos;
}

// System messages go first, wherever they stand. R1's distillations keep only the last.
std::string system_prompt(const Conversation& conversation) {
  const bool joins = conversation.source.empty() || conversation.source_has("is_first_sp");
  std::optional<std::string> prompt;
  for (const Message& message : conversation.messages) {
    if (message.role != kSystemRole) continue;
    prompt = prompt && joins ? *prompt + "\n\n" + message.content : message.content;
  }
  return prompt.value_or("");
}

void write(const Conversation& conversation, PromptWriter& out) {
  const bool hybrid = is_hybrid(conversation.source);
  // Copies of the hybrids' templates differ on whether an empty thought has its opening tag.
  const bool opens_past = conversation.source_has("'<think></think>'");
  const bool opens_next =
      opens_past || conversation.source_has("thinking_start_token + thinking_end_token");
  const bool drops_reasoning = conversation.source_has("split('</think>'");

  out.marker(bos_in(conversation.source, kBegin)).text(system_prompt(conversation));
  for (const Message& message : conversation.messages) {
    if (message.role == kUserRole) out.marker(kUser).text(message.content);
    if (message.role != kAssistantRole) continue;
    out.marker(kAssistant);
    if (hybrid && opens_past) out.marker(kThinkStart);
    if (hybrid) out.marker(kThinkEnd);
    out.text(drops_reasoning ? without_reasoning(message.content) : message.content).marker(kEnd);
  }

  out.marker(kAssistant);
  if (hybrid && conversation.thinks.value_or(false)) {
    out.marker(kThinkStart).end_in_reasoning();
  } else if (hybrid) {
    if (opens_next) out.marker(kThinkStart);
    out.marker(kThinkEnd);
  } else if (conversation.source_has("<｜Assistant｜><think>")) {
    out.marker(kThinkStart).text("\n").end_in_reasoning();
  }
}

}  // namespace
}  // namespace deepseek

constinit const ChatFormat kDeepSeekFormat{.name = "deepseek3",
                                           .markers = deepseek::kMarkers,
                                           .end_of_turn = deepseek::kEnd,
                                           .write = deepseek::write,
                                           .has_thinking_switch = deepseek::is_hybrid,
                                           .signs_of_others = deepseek::kSignsOfOthers};

}  // namespace kconv
