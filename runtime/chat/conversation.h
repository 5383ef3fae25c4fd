#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/token.h"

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

// What a prompt says about how to read its reply.
struct ReplyMarkup {
  std::optional<Token> end_of_turn;
  bool has_tags = false;  // Kimi K3's, as in <|open|>response<|sep|>, instead of <think>
  bool starts_in_reasoning = false;
};

struct ChatPrompt {
  std::vector<Token> tokens;
  std::optional<ReplyMarkup> reply;  // empty unless it is a chat's
};

}  // namespace kconv
