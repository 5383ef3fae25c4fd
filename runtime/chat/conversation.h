#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kconv {

inline constexpr std::string_view kSystemRole = "system";
inline constexpr std::string_view kUserRole = "user";
inline constexpr std::string_view kAssistantRole = "assistant";

// Around a reply's reasoning, in all formats but Kimi K3's.
inline constexpr std::string_view kThinkStart = "<think>";
inline constexpr std::string_view kThinkEnd = "</think>";

struct Message {
  std::string_view role;  // one of the three above
  std::string content;
  // Few formats have a place for these.
  std::string name;
  std::string reasoning;
};

// What a format turns into a prompt.
struct Conversation {
  std::span<const Message> messages;  // at least one
  // The model's Jinja template, or nothing. It is never run: models that share a format differ in
  // details, such as the default system prompt, and those are read from its text.
  std::string_view source;
  std::optional<bool> thinks;  // empty for the model's default

  bool starts_with_system() const { return messages.front().role == kSystemRole; }
  bool source_has(std::string_view text) const { return source.find(text) != std::string::npos; }
};

}  // namespace kconv
