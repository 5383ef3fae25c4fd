#include "runtime/generation.h"

namespace kconv {
namespace {

// How much of a prompt is computed without looking for a cancellation.
constexpr size_t kUnbrokenTokens = 512;

}  // namespace

StopReason generate(Sequence& sequence, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    const GenerationOptions& options, const std::function<void(Token)>& emit) {
  Sampler sampler(options.sampling);
  std::span<const Token> unfed = prompt;
  Token token = 0;
  for (size_t count = 0; count < options.max_tokens;) {
    if (options.is_cancelled && options.is_cancelled()) return StopReason::kCancelled;
    if (count > 0 && sequence.room() == 0) return StopReason::kContext;
    // A prompt that cannot fit goes in whole, to be refused before any work.
    const bool is_split = unfed.size() > kUnbrokenTokens && unfed.size() <= sequence.room();
    std::vector<float> logits = sequence.feed(is_split ? unfed.first(kUnbrokenTokens) : unfed);
    if (is_split) {
      unfed = unfed.subspan(kUnbrokenTokens);
      continue;
    }
    token = sampler.sample(logits, sequence.tokens());
    if (token == options.end_token || tokenizer.ends_generation(token)) {
      return StopReason::kEndToken;
    }
    emit(token);
    unfed = {&token, 1};
    ++count;
  }
  return StopReason::kLength;
}

}  // namespace kconv
