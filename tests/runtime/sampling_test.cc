// Choosing tokens, and turning their bytes into text.
#include "runtime/sampling.h"

#include <cmath>
#include <numeric>

#include "runtime/tokenizer/text_stream.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

using Probabilities = std::map<Token, double>;

Probabilities distribution(const SamplingOptions& options, std::vector<float> logits,
                           const std::vector<Token>& history = {}) {
  Sampler sampler(options);
  Probabilities result;
  double total = 0;
  for (const auto [token, weight] : sampler.choices(logits, history)) {
    total += result[token] = weight;
  }
  for (auto& [token, probability] : result) probability /= total;
  return result;
}

void expect_near(const Probabilities& found, const Probabilities& expected) {
  ASSERT_EQ(found.size(), expected.size());
  for (const auto& [token, probability] : expected) {
    ASSERT_TRUE(found.contains(token)) << token;
    EXPECT_NEAR(found.at(token), probability, 1e-5) << token;
  }
}

std::vector<float> tenths() {
  return {std::log(0.1F), std::log(0.2F), std::log(0.3F), std::log(0.4F)};
}

// The probabilities are those that llama.cpp's test-sampling expects.
TEST(Sampling, FiltersAsLlamaCppDoes) {
  const Probabilities one{{3, 1}};
  const Probabilities two{{2, 0.428571}, {3, 0.571429}};
  const Probabilities three{{1, 0.222222}, {2, 0.333333}, {3, 0.444444}};
  const Probabilities all{{0, 0.1}, {1, 0.2}, {2, 0.3}, {3, 0.4}};
  const auto with = [](double SamplingOptions::* member, double value) {
    SamplingOptions options{.temperature = 1};
    options.*member = value;
    return distribution(options, tenths());
  };
  expect_near(with(&SamplingOptions::temperature, 0), one);
  expect_near(with(&SamplingOptions::top_k, 1), one);
  expect_near(with(&SamplingOptions::top_k, 3), three);
  for (const double off : {-1, 0, 4, 5}) expect_near(with(&SamplingOptions::top_k, off), all);
  expect_near(with(&SamplingOptions::top_p, 0), one);
  expect_near(with(&SamplingOptions::top_p, 0.69), two);
  expect_near(with(&SamplingOptions::top_p, 0.8), three);
  expect_near(with(&SamplingOptions::min_p, 0.24), all);
  expect_near(with(&SamplingOptions::min_p, 0.26), three);
  expect_near(with(&SamplingOptions::min_p, 0.74), two);
  expect_near(with(&SamplingOptions::min_p, 1), one);
}

TEST(Sampling, AppliesTopKThenTopPThenMinPThenTheTemperature) {
  // Of the top two, 0.4 is 57%. Of all four it would not be enough.
  expect_near(distribution({.temperature = 1, .top_k = 2, .top_p = 0.5}, tenths()), {{3, 1}});
  // After min-p, 0.4 would be enough.
  EXPECT_EQ(distribution({.temperature = 1, .top_p = 0.5, .min_p = 0.6}, tenths()).size(), 2);
  // Squared, 0.3 would be less than 0.6 of 0.4.
  expect_near(distribution({.temperature = 0.5, .min_p = 0.6}, tenths()), {{2, 0.36}, {3, 0.64}});
}

TEST(Sampling, PenalizesRecentTokens) {
  const auto penalized = [](SamplingOptions options) {
    std::vector<float> logits{4, -4, 4, 4};
    Sampler(options).choices(logits, std::vector<Token>{2, 0, 1, 0});
    return logits;
  };
  EXPECT_THAT(penalized({.repeat_penalty = 2}), ElementsAre(2, -8, 2, 4));
  EXPECT_THAT(penalized({.repeat_penalty = 2, .repeat_last_n = -1}), ElementsAre(2, -8, 2, 4));
  EXPECT_THAT(penalized({.repeat_penalty = 2, .repeat_last_n = 3}), ElementsAre(2, -8, 4, 4));
  EXPECT_THAT(penalized({.repeat_penalty = 2, .repeat_last_n = 0}), ElementsAre(4, -4, 4, 4));
  EXPECT_THAT(penalized({.presence_penalty = 1, .frequency_penalty = 0.5}),
              ElementsAre(2, -5.5, 2.5, 4));
  expect_near(distribution({.repeat_penalty = 2}, {4, 3}, {0}), {{1, 1}});
}

// The definitions, with a sort.
std::vector<Token> survivors(const SamplingOptions& options, const std::vector<float>& logits) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](Token token) { return logits[token]; });
  if (options.top_k > 0) order.resize(static_cast<size_t>(options.top_k));
  const auto weight = [&](Token token) { return std::exp(logits[token] - logits[order.front()]); };
  double total = 0;
  for (const Token token : order) total += weight(token);
  std::vector<Token> kept;
  double sum = 0;
  for (const Token token : order) {
    if ((options.top_p < 1 && sum >= options.top_p * total) || weight(token) < options.min_p) break;
    kept.push_back(token);
    sum += weight(token);
  }
  std::ranges::sort(kept);
  return kept;
}

TEST(Sampling, KeepsWhatASortWouldAmongManyTies) {
  std::mt19937 random(1);
  for (const float step : {0.0F, 0.01F, 0.25F}) {
    std::vector<float> logits(3000);
    for (float& logit : logits) logit = step * static_cast<float>(random() % 300);
    for (const double top_k : {0, 1, 40, 2999}) {
      for (const double top_p : {0.3001, 0.9501, 1.0}) {
        for (const double min_p : {0.0, 0.2}) {
          const SamplingOptions options{1, 0, top_k, top_p, min_p};
          std::vector<Token> kept;
          for (const auto& choice : distribution(options, logits)) kept.push_back(choice.first);
          EXPECT_EQ(kept, survivors(options, logits)) << step << ' ' << top_k << ' ' << top_p;
        }
      }
    }
  }
}

TEST(Sampling, ASeedFixesTheDraws) {
  // The C++ standard gives mt19937_64's 10,000th number as 9981545732273789042, or 0.5411 of 2^64.
  Sampler sampler({.temperature = 1, .seed = std::mt19937_64::default_seed});
  std::array<int, 4> counts{};
  for (int draw = 1; draw < 10'000; ++draw) {
    std::vector<float> logits = tenths();
    ++counts.at(sampler.sample(logits, {}));
  }
  for (int token = 0; token < 4; ++token) EXPECT_NEAR(counts.at(token), 1000 * (token + 1), 150);
  std::vector<float> level(10'000);
  EXPECT_EQ(sampler.sample(level, {}), 5411);
}

TEST(Sampling, SurvivesExtremes) {
  for (const double temperature : {1e-44, 1e-300, 1e9}) {
    std::vector<float> logits{-3e38F, 3e38F, 0};
    Sampler sampler({.temperature = temperature, .top_p = 0.9, .repeat_penalty = 0.01});
    EXPECT_EQ(sampler.sample(logits, std::vector<Token>{1}), 1);
  }
}

std::vector<std::string> streamed(const std::vector<std::string>& parts,
                                  std::vector<std::string> stop_texts = {}) {
  TextStream stream(std::move(stop_texts));
  std::vector<std::string> pieces;
  for (const std::string& part : parts) pieces.push_back(stream.add(part));
  pieces.push_back(stream.finish());
  return pieces;
}

TEST(TextStream, NeverSplitsACharacter) {
  EXPECT_THAT(streamed({"a\xF0", "\x9F", "\x98\x80\xC3", "\xA9"}),
              ElementsAre("a", "", "😀", "é", ""));
  EXPECT_THAT(streamed({"\xE4\xBD", "a", "\xFF", "\xE4"}),
              ElementsAre("", "\uFFFDa", "\uFFFD", "", "\uFFFD"));
}

// The Unicode Standard's tables 3-8 to 3-11.
TEST(TextStream, ReplacesInvalidBytesAsUnicodeRecommends) {
  for (const auto& [bytes, pattern] :
       std::map<std::string, std::string>{{"\xC0\xAF\xE0\x80\xBF\xF0\x81\x82\x41", "????????A"},
                                          {"\xED\xA0\x80\xED\xBF\xBF\xED\xAF\x41", "????????A"},
                                          {"\xF4\x91\x92\x93\xFF\x41\x80\xBF\x42", "?????A??B"},
                                          {"\xE1\x80\xE2\xF0\x91\x92\xF1\xBF\x41", "????A"}}) {
    std::string expected;
    for (const char c : pattern) expected += c == '?' ? "\uFFFD" : std::string(1, c);
    EXPECT_THAT(streamed({bytes}), ElementsAre(expected, ""));
  }
}

TEST(TextStream, HoldsBackOnlyWhatMayBecomeAStopText) {
  EXPECT_THAT(streamed({"one E", "N", "D two", "three"}, {"END"}),
              ElementsAre("one ", "", "", "", ""));
  EXPECT_THAT(streamed({"E", "EN", "d E"}, {"END"}), ElementsAre("", "E", "ENd ", "E"));
  EXPECT_THAT(streamed({"abcd"}, {"d", "bc"}), ElementsAre("a", ""));
  EXPECT_THAT(streamed({"a\xC3", "\xA9!"}, {"é"}), ElementsAre("a", "", ""));
}

}  // namespace
}  // namespace kconv
