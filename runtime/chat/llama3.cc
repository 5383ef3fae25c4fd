// <|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>
#include <ctime>

#include "runtime/chat/formats.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace llama3 {
namespace {

constexpr std::string_view kHeaderStart = "<|start_header_id|>";
constexpr std::string_view kHeaderEnd = "<|end_header_id|>";
constexpr std::string_view kBegin = "<|begin_of_text|>";
constexpr std::string_view kEnd = "<|eot_id|>";
constexpr std::array kMarkers{kHeaderStart, kHeaderEnd, kBegin, kEnd};

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%d %b %Y", ::localtime_r(&now, &local));
  return text.data();
}

// From 3.1 on, a system turn always opens with two dates. Only 3.2 looks at the clock.
std::string dates(const Conversation& conversation) {
  const auto cutoff = find_literal(conversation.source, "Cutting Knowledge Date: ", "\n");
  const auto fixed = find_literal(conversation.source, "date_string = \"", "\"");
  if (!cutoff || !fixed) return "";
  return "Cutting Knowledge Date: " + *cutoff +
         "\nToday Date: " + (conversation.source_has("strftime_now") ? today() : *fixed) + "\n\n";
}

void write(const Conversation& conversation, PromptWriter& out) {
  const auto header = [&](std::string_view role) -> PromptWriter& {
    return out.marker(kHeaderStart).text(role).marker(kHeaderEnd).text("\n\n");
  };
  out.marker(bos_in(conversation.source, kBegin));
  std::span<const Message> messages = conversation.messages;
  if (const std::string opening = dates(conversation); !opening.empty()) {
    header(kSystemRole).text(opening);
    if (conversation.starts_with_system()) {
      out.text(trim(messages.front().content));
      messages = messages.subspan(1);
    }
    out.marker(kEnd);
  }
  for (const Message& message : messages) {
    header(message.role).text(trim(message.content)).marker(kEnd);
  }
  header(kAssistantRole);
}

}  // namespace
}  // namespace llama3

constinit const ChatFormat kLlama3Format{"llama3", llama3::kMarkers, llama3::kEnd, llama3::write};

}  // namespace kconv
