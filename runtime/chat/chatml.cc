// <|im_start|>user\nHi<|im_end|>\n
#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace chatml {
namespace {

constexpr std::string_view kStart = "<|im_start|>";
constexpr std::string_view kEnd = "<|im_end|>";
constexpr std::array kMarkers{kStart, kEnd};
// Phi-4, SmolVLM, and models that reason, each of which has rules of its own for that.
constexpr std::array<std::string_view, 3> kSignsOfOthers{"<|im_sep|>", "<end_of_utterance>",
                                                         "think>"};

void write_bos(const Conversation& conversation, PromptWriter& out) {
  const Vocabulary& vocabulary = out.tokenizer().vocabulary();
  const bool is_wanted =
      conversation.source.empty() ? vocabulary.adds_bos : conversation.source_has("bos_token");
  const std::optional<Token> bos = out.tokenizer().find_special("bos");
  if (!is_wanted) return;
  const std::string usual = bos ? vocabulary.tokens[*bos] : "";
  const std::string meant = bos_in(conversation.source, usual);
  if (bos && meant == usual) {
    out.token(*bos);
  } else {
    out.marker(meant);
  }
}

void write(const Conversation& conversation, PromptWriter& out) {
  const auto turn = [&](std::string_view role, std::string_view content) {
    out.marker(kStart).text(role).text("\n").text(content).marker(kEnd).text("\n");
  };
  write_bos(conversation, out);
  if (!conversation.starts_with_system()) {
    const auto system = find_literal(conversation.source, "<|im_start|>system\n", kEnd);
    if (system) turn(kSystemRole, *system);
  }
  for (const Message& message : conversation.messages) turn(message.role, message.content);
  out.marker(kStart).text("assistant\n");
}

}  // namespace
}  // namespace chatml

constinit const ChatFormat kChatMlFormat{.name = "chatml",
                                         .markers = chatml::kMarkers,
                                         .end_of_turn = chatml::kEnd,
                                         .write = chatml::write,
                                         .signs_of_others = chatml::kSignsOfOthers};

}  // namespace kconv
