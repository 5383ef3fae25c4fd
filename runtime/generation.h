#pragma once

#include <functional>

#include "runtime/sampling.h"
#include "runtime/sequence.h"
#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

struct GenerationOptions {
  size_t max_tokens = 128;
  SamplingOptions sampling;
  std::optional<Token> end_token;  // besides the vocabulary's own
  // If set, it is asked before each token and between the layers of the prompt.
  std::function<bool()> is_cancelled;
};

enum class StopReason : uint8_t { kEndToken, kLength, kContext, kCancelled, kStopText };

// Feeds `prompt` after whatever the sequence holds and continues it, calling `emit` with each new
// token. A token that ends generation is not emitted.
StopReason generate(Sequence& sequence, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    const GenerationOptions& options, const std::function<void(Token)>& emit);

}  // namespace kconv
