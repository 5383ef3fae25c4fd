// From a prompt to text: what the command line and the server share.
#pragma once

#include "runtime/chat/conversation.h"
#include "runtime/generation.h"

namespace kconv {

struct CompletionRequest {
  ChatPrompt prompt;  // whole, and not empty
  GenerationOptions options;
  std::vector<std::string> stop_texts;  // looked for in the text, and not in the reasoning
};

struct Completion {
  std::vector<Token> tokens;
  std::string text;
  std::string reasoning;
  size_t cached_tokens = 0;  // of the prompt
  StopReason reason = StopReason::kLength;
};

// Gets UTF-8 that is not empty.
using TextSink = std::function<void(std::string_view text, bool is_reasoning)>;

// Keeps what the sequence holds if the prompt extends it, and otherwise starts afresh.
Completion complete(Sequence& sequence, const Tokenizer& tokenizer,
                    const CompletionRequest& request, const TextSink& sink = {});

}  // namespace kconv
