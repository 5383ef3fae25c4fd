// <|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>
#pragma once

#include <span>

#include "runtime/chat/conversation.h"
#include "runtime/chat/prompt_writer.h"

namespace kconv::kimi_k3 {

inline constexpr std::string_view kOpen = "<|open|>";
inline constexpr std::string_view kClose = "<|close|>";
inline constexpr std::string_view kSeparator = "<|sep|>";
inline constexpr std::string_view kEnd = "<|end_of_msg|>";
// How a prompt ends if its reply starts with reasoning.
inline constexpr std::string_view kReasoningStart = "<|open|>think<|sep|>";

// Moonshot defines the format in code, encoding_k3.py, which encodes each segment on its own.
void write_prompt(std::span<const Message> messages, bool thinks, PromptWriter& out);

}  // namespace kconv::kimi_k3
