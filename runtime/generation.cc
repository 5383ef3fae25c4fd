#include "runtime/generation.h"

#include <limits>

namespace kconv {

StopReason generate(Sequence& sequence, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    const GenerationOptions& options, const std::function<void(Token)>& emit) {
  Sampler sampler(options.sampling);
  std::span<const Token> unfed = prompt;
  Token token = 0;
  for (size_t count = 0; count < options.max_tokens; ++count) {
    if (options.is_cancelled && options.is_cancelled()) return StopReason::kCancelled;
    if (count > 0 && sequence.room() == 0) return StopReason::kContext;
    std::vector<float> logits =
        sequence.feed(unfed, Sequence::Logits::kLast, count == 0 ? options.is_cancelled : nullptr);
    if (logits.empty()) return StopReason::kCancelled;
    for (const Token id : tokenizer.vocabulary().suppressed_ids) {
      if (id < logits.size()) logits[id] = std::numeric_limits<float>::lowest();
    }
    token = sampler.sample(logits, sequence.tokens());
    if (token == options.end_token || tokenizer.ends_generation(token)) {
      return StopReason::kEndToken;
    }
    emit(token);
    unfed = {&token, 1};
  }
  return StopReason::kLength;
}

}  // namespace kconv
