#include "runtime/sampling.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "quant/error.h"

namespace kconv {
namespace {

// As the token of a last candidate, it keeps every token of that logit.
constexpr Token kAnyToken = UINT32_MAX;

}  // namespace

void SamplingSetting::set(SamplingOptions& options, std::optional<double> value) const {
  if (!value || std::isnan(*value) || *value < least || *value > most ||
      (is_whole && *value != std::floor(*value))) {
    fail_usage("is not valid; give a {}number from {} to {}", is_whole ? "whole " : "", least,
               most);
  }
  options.*member = *value;
}

void Sampler::penalize(std::span<float> logits, std::span<const Token> history) {
  const auto repeat = static_cast<float>(options_.repeat_penalty);
  const auto presence = static_cast<float>(options_.presence_penalty);
  const auto frequency = static_cast<float>(options_.frequency_penalty);
  if (repeat == 1 && presence == 0 && frequency == 0) return;
  if (options_.repeat_last_n >= 0) {
    history = history.last(std::min(history.size(), static_cast<size_t>(options_.repeat_last_n)));
  }
  recent_.assign(history.begin(), history.end());
  std::ranges::sort(recent_);
  for (auto uses = recent_.begin(); uses != recent_.end();) {
    const auto next = std::upper_bound(uses, recent_.end(), *uses);
    float& logit = logits[*uses];
    logit = logit <= 0 ? logit * repeat : logit / repeat;
    logit -= static_cast<float>(next - uses) * frequency + presence;
    logit = std::clamp(logit, -FLT_MAX, FLT_MAX);
    uses = next;
  }
}

Sampler::Candidate Sampler::last_of_top_k(std::span<const float> logits) {
  Candidate last{-INFINITY, kAnyToken};
  if (options_.top_k <= 0 || options_.top_k >= static_cast<double>(logits.size())) return last;
  const auto count = static_cast<ptrdiff_t>(options_.top_k);
  const auto shrink = [&] {
    std::nth_element(candidates_.begin(), candidates_.begin() + count - 1, candidates_.end());
    candidates_.resize(count);
    last = candidates_.back();
  };
  // The bar soon rises so high that most tokens cost one comparison.
  candidates_.clear();
  for (Token token = 0; token < logits.size(); ++token) {
    if (logits[token] <= last.logit) continue;
    candidates_.push_back({logits[token], token});
    if (std::ssize(candidates_) == 2 * count) shrink();
  }
  shrink();
  return last;
}

Sampler::Candidate Sampler::last_of_top_p(std::span<const float> logits, Candidate best,
                                          Candidate last) {
  if (options_.top_p >= 1) return last;
  const auto weight = [&](Candidate candidate) { return std::exp(candidate.logit - best.logit); };
  // All the tokens below this weight together have less than the share that is cut off.
  const double negligible = (1 - options_.top_p) / static_cast<double>(logits.size());
  double total = 0;
  candidates_.clear();
  for (Token token = 0; token < logits.size(); ++token) {
    const Candidate candidate{logits[token], token};
    if (last < candidate) continue;
    const float own = weight(candidate);
    total += own;
    if (own >= negligible) candidates_.push_back(candidate);
  }

  // Quickselect, by weight instead of by rank.
  double wanted = options_.top_p * total;
  std::span<Candidate> rest = candidates_;
  while (rest.size() > 1) {
    const std::span<Candidate> likelier = rest.first(rest.size() / 2);
    std::nth_element(rest.begin(), rest.begin() + std::ssize(likelier), rest.end());
    double sum = 0;
    for (const Candidate candidate : likelier) sum += weight(candidate);
    if (sum >= wanted) {
      rest = likelier;
    } else {
      wanted -= sum;
      rest = rest.subspan(likelier.size());
    }
  }
  return rest.front();
}

std::span<const Sampler::Choice> Sampler::choices(std::span<float> logits,
                                                  std::span<const Token> history) {
  penalize(logits, history);
  Candidate best{logits.front(), 0};
  for (Token token = 1; token < logits.size(); ++token) {
    if (logits[token] > best.logit) best = {logits[token], token};
  }
  const auto temperature = static_cast<float>(options_.temperature);
  if (temperature <= 0) return choices_ = {{best.token, 1}};

  const Candidate last_of_min_p{best.logit + std::log(static_cast<float>(options_.min_p)),
                                kAnyToken};
  const Candidate last =
      std::min(last_of_top_p(logits, best, last_of_top_k(logits)), last_of_min_p);
  choices_.clear();
  for (Token token = 0; token < logits.size(); ++token) {
    if (last < Candidate{logits[token], token}) continue;
    choices_.push_back({token, std::exp((logits[token] - best.logit) / temperature)});
  }
  return choices_;
}

Token Sampler::sample(std::span<float> logits, std::span<const Token> history) {
  const std::span<const Choice> all = choices(logits, history);
  double total = 0;
  for (const Choice choice : all) total += choice.weight;
  // The standard fixes the generator's numbers, but not what its distributions make of them.
  const double drawn = total * (static_cast<double>(random_() >> 11) * 0x1p-53);
  double sum = 0;
  for (const Choice choice : all) {
    sum += choice.weight;
    if (sum > drawn) return choice.token;
  }
  return all.back().token;
}

}  // namespace kconv
