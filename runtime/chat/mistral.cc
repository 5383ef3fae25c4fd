// <s>[INST] Hi[/INST] Hello</s>, of Mistral 7B, Mixtral and Nemo. Each release has its spaces in
// other places. In the first ones the brackets are ordinary text.
#include "formats/vocabulary/plain_text.h"
#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace mistral {
namespace {

constexpr std::string_view kBegin = "<s>";
constexpr std::string_view kEnd = "</s>";
constexpr std::string_view kOpen = "[INST]";
constexpr std::string_view kClose = "[/INST]";
constexpr std::array kMarkers{kBegin, kEnd};
// Llama 2, LLaVA, Mistral's formats with a turn for the system, and one that merges turns.
constexpr std::array<std::string_view, 4> kSignsOfOthers{"<<SYS>>", "<image>", "[SYSTEM_PROMPT]",
                                                         "__sentinel__"};

struct Layout {
  bool space_before_open = false;
  bool space_after_open = false;
  bool space_before_close = false;
  bool space_before_reply = false;
  bool space_after_end = false;
  bool trims_reply = false;
  bool system_goes_last = true;
};

// Without a template, it is that of the latest release with such a vocabulary.
Layout layout_of(const Conversation& conversation, const Vocabulary& vocabulary) {
  if (conversation.source.empty()) {
    const bool spaced = vocabulary.is_sentence_piece();
    return {.space_after_open = spaced, .space_before_reply = spaced, .trims_reply = spaced};
  }
  const std::string source = replace_all(conversation.source, "\"", "'");
  const auto has = [&](std::string_view text) { return source.find(text) != std::string::npos; };
  return {.space_before_open = has("' [INST]"),
          .space_after_open = has("[INST] '"),
          .space_before_close = has("' [/INST]"),
          .space_before_reply = has("' ' + message['content']"),
          .space_after_end = has("eos_token + ' '"),
          .trims_reply = has("|trim + eos_token"),
          .system_goes_last = has("loop.last and system_message")};
}

// The templates take one system message, at the start, or none. Here any others join it.
std::string system_prompt(const Conversation& conversation) {
  std::string prompt;
  for (const Message& message : conversation.messages) {
    if (message.role == kSystemRole) prompt += message.content + "\n\n";
  }
  return prompt;
}

void write(const Conversation& conversation, PromptWriter& out) {
  const Layout layout = layout_of(conversation, out.tokenizer().vocabulary());
  const auto space_if = [&](bool is_wanted) -> PromptWriter& {
    return out.text(is_wanted ? " " : "");
  };
  const auto instruct = [&](std::string_view system, std::string_view text) {
    space_if(layout.space_before_open).marker(kOpen);
    space_if(layout.space_after_open).text(system).text(text);
    space_if(layout.space_before_close).marker(kClose);
  };
  const Message* carrier = nullptr;
  for (const Message& message : conversation.messages) {
    if (message.role == kUserRole && (carrier == nullptr || layout.system_goes_last)) {
      carrier = &message;
    }
  }

  const std::string system = system_prompt(conversation);
  out.marker(bos_in(conversation.source, kBegin));
  if (carrier == nullptr && !system.empty()) instruct(system, "");
  for (const Message& message : conversation.messages) {
    if (message.role == kUserRole) instruct(&message == carrier ? system : "", message.content);
    if (message.role != kAssistantRole) continue;
    space_if(layout.space_before_reply);
    out.text(layout.trims_reply ? trim(message.content) : message.content).marker(kEnd);
    space_if(layout.space_after_end);
  }
}

}  // namespace
}  // namespace mistral

constinit const ChatFormat kMistralFormat{.name = "mistral",
                                          .markers = mistral::kMarkers,
                                          .end_of_turn = mistral::kEnd,
                                          .write = mistral::write,
                                          .signs_of_others = mistral::kSignsOfOthers,
                                          .sign = mistral::kOpen};

}  // namespace kconv
