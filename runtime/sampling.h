// Choosing a token, by llama.cpp's rules and in its order: penalties, top-k, top-p, min-p, and
// only then the temperature.
#pragma once

#include <array>
#include <optional>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/backend.h"

namespace kconv {

// The defaults take the likeliest token, and turn every filter off.
struct SamplingOptions {
  double temperature = 0;
  uint64_t seed = 0;
  double top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repeat_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  double repeat_last_n = 64;
};

// One option, as the command line and the server take it.
struct SamplingSetting {
  std::string_view field;
  std::string_view flags;
  double SamplingOptions::* member;
  double least;
  double most;
  bool is_whole;
  std::string_view help;

  // A usage error unless there is a value, and it is in range.
  void set(SamplingOptions& options, std::optional<double> value) const;
};

inline constexpr std::array kSamplingSettings{
    SamplingSetting{"temperature", "--temperature,--temp", &SamplingOptions::temperature, 0, 1e9,
                    false, "The temperature; 0 always takes the likeliest token"},
    SamplingSetting{"top_k", "--top_k,--top-k", &SamplingOptions::top_k, -1, INT32_MAX, true,
                    "Keep this many of the likeliest tokens; 0 for all"},
    SamplingSetting{"top_p", "--top_p,--top-p", &SamplingOptions::top_p, 0, 1, false,
                    "Keep the fewest tokens that have this much of the probability"},
    SamplingSetting{"min_p", "--min_p,--min-p", &SamplingOptions::min_p, 0, 1, false,
                    "Keep tokens with at least this share of the likeliest one's probability"},
    SamplingSetting{"repeat_penalty", "--repeat_penalty,--repeat-penalty",
                    &SamplingOptions::repeat_penalty, 0.01, 100, false,
                    "Divide the logits of recent tokens by this, or multiply negative ones"},
    SamplingSetting{"presence_penalty", "--presence_penalty,--presence-penalty",
                    &SamplingOptions::presence_penalty, -100, 100, false,
                    "Subtract this from the logits of recent tokens"},
    SamplingSetting{"frequency_penalty", "--frequency_penalty,--frequency-penalty",
                    &SamplingOptions::frequency_penalty, -100, 100, false,
                    "Subtract this once for each recent use"},
    SamplingSetting{"repeat_last_n", "--repeat_last_n,--repeat-last-n",
                    &SamplingOptions::repeat_last_n, -1, INT32_MAX, true,
                    "How many tokens are recent, the prompt's included; -1 for all"},
};

// Takes time in proportion to the vocabulary, and sorts none of it. The same seed and logits give
// the same tokens with any standard library. Of equal logits, the lower id counts as likelier.
class Sampler {
 public:
  struct Choice {
    Token token;
    float weight;  // in proportion to its probability
  };

  explicit Sampler(const SamplingOptions& options) : options_(options), random_(options.seed) {}

  // `logits` must be finite, and are penalized in place. `history` is every token so far.
  Token sample(std::span<float> logits, std::span<const Token> history);
  // What sample() draws from, in order of id. Valid until the next call.
  std::span<const Choice> choices(std::span<float> logits, std::span<const Token> history);

 private:
  struct Candidate {
    float logit;
    Token token;

    // The likelier comes first.
    bool operator<(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token < other.token);
    }
  };

  void penalize(std::span<float> logits, std::span<const Token> history);
  // Each filter keeps the likeliest tokens down to some last one, which these return.
  Candidate last_of_top_k(std::span<const float> logits);
  Candidate last_of_top_p(std::span<const float> logits, Candidate best, Candidate last);

  SamplingOptions options_;
  std::mt19937_64 random_;
  // Kept between calls only for their capacity.
  std::vector<Token> recent_;
  std::vector<Candidate> candidates_;
  std::vector<Choice> choices_;
};

}  // namespace kconv
