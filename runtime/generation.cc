#include "runtime/generation.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace kconv {
namespace {

// The standard's distributions differ between libraries, and a seed should mean one text
// everywhere.
Token sample(std::vector<float> logits, float temperature, std::mt19937_64& random) {
  const auto best = std::max_element(logits.begin(), logits.end());
  const auto likeliest = static_cast<Token>(best - logits.begin());
  if (temperature <= 0) return likeliest;
  const float peak = *best;
  double total = 0;
  for (float& logit : logits) {
    logit = std::exp((logit - peak) / temperature);
    total += logit;
  }
  double left = total * static_cast<double>(random() >> 11) * 0x1p-53;
  for (Token token = 0; token < logits.size(); ++token) {
    left -= logits[token];
    if (left < 0) return token;
  }
  return likeliest;
}

}  // namespace

StopReason generate(Sequence& sequence, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    const GenerationOptions& options, const std::function<void(Token)>& emit) {
  std::mt19937_64 random(options.seed);
  Token token = 0;
  for (size_t count = 0; count < options.max_tokens; ++count) {
    if (count > 0 && sequence.room() == 0) return StopReason::kContext;
    token = sample(sequence.feed(count == 0 ? prompt : std::span(&token, 1)), options.temperature,
                   random);
    if (tokenizer.ends_generation(token)) return StopReason::kEndToken;
    emit(token);
  }
  return StopReason::kLength;
}

}  // namespace kconv
