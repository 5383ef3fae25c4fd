#pragma once

#include <functional>

#include "runtime/sequence.h"
#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

struct GenerationOptions {
  size_t max_tokens = 128;
  float temperature = 0;  // 0 always takes the likeliest token
  uint64_t seed = 0;
};

enum class StopReason : uint8_t { kEndToken, kLength, kContext };

// Continues `prompt`, calling `emit` with each new token. A token that ends generation is not
// emitted.
StopReason generate(Sequence& sequence, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    const GenerationOptions& options, const std::function<void(Token)>& emit);

}  // namespace kconv
