#include "runtime/engine.h"

#include "quant/error.h"

namespace kconv {
namespace {

// Steps are numbered in the order in which they run.
constexpr uint32_t kEmbeddingStep = 0;
constexpr uint32_t kOutputStep = UINT32_MAX;
uint32_t attention_step(size_t layer) { return 1 + 2 * layer; }
uint32_t feed_forward_step(size_t layer) { return 2 + 2 * layer; }

std::string step_name(uint32_t step) {
  if (step == kEmbeddingStep) return "the embedding";
  if (step == kOutputStep) return "the output layer";
  return fmt::format("the {} of layer {}", step % 2 == 1 ? "attention" : "feed-forward network",
                     (step - 1) / 2);
}

}  // namespace

Engine::Engine(const LoadedModel& loaded, Backend& backend)
    : loaded_(loaded),
      backend_(backend),
      network_(make_network(loaded.model(), loaded.experts(), backend)) {}

void Engine::embed(std::span<const Token> tokens, size_t position, View states) const {
  for (const Token token : tokens) {
    if (token < network_->vocabulary_size()) continue;
    fail_usage("{}: has no token {}; use ids below {}", origin(), token,
               network_->vocabulary_size());
  }
  for_each_slice(tokens.size(), [&](size_t first, size_t count) {
    network_->embed(tokens.subspan(first, count), position + first, states.rows(first, count));
  });
  backend_.check_finite(states, kEmbeddingStep);
}

void Engine::attend(size_t layer, const Past& past, size_t position, View states) const {
  loaded_.text_limit().check(position + states.tokens);
  for_each_slice(states.tokens, [&](size_t first, size_t count) {
    network_->attend(layer, past, position + first, states.rows(first, count));
    backend_.check_finite(states.rows(first, count), attention_step(layer));
  });
}

void Engine::feed_forward(size_t layer, View states) const {
  for_each_slice(
      states.tokens,
      [&](size_t first, size_t count) {
        network_->feed_forward(layer, states.rows(first, count));
        backend_.check_finite(states.rows(first, count), feed_forward_step(layer));
      },
      network_->has_experts(layer) ? states.tokens : kSliceTokens);
}

void Engine::logits(View states, std::span<float> out) const {
  for_each_slice(states.tokens, [&](size_t first, size_t count) {
    const Activations logits = network_->logits(states.rows(first, count));
    backend_.check_finite(logits, kOutputStep);
    backend_.download(logits, out.subspan(first * logits.width, count * logits.width));
  });
  check();
}

void Engine::check() const {
  const std::optional<Fault> fault = backend_.take_fault();
  if (!fault) return;
  if (fault->overflows_cache) {
    fail_input(
        "{}: gives values too large for the cache, first in {}; set --cache-type-k and "
        "--cache-type-v to bf16",
        origin(), step_name(fault->place));
  }
  fail_input(
      "{}: gives values that are not finite, first in {}; check it with \"kconv verify "
      "--checksums\"",
      origin(), step_name(fault->place));
}

}  // namespace kconv
