#include "runtime/sequence.h"

#include <algorithm>

#include "quant/error.h"

namespace kconv {
namespace {

// Bounds the activations of a long prompt.
constexpr size_t kBatchTokens = 256;

}  // namespace

size_t Sequence::trained_context(const Model& model) {
  return std::min<uint64_t>(model.metadata.count(model.key("context_length")), INT32_MAX);
}

Sequence::Sequence(const LoadedModel& loaded, Backend& backend, size_t context)
    : loaded_(loaded),
      origin_(loaded.model().metadata.origin()),
      backend_(backend),
      context_(std::min(context, trained_context(loaded.model()))),
      network_(make_network(loaded.model(), loaded.experts(), backend, context_)),
      vocabulary_size_(loaded.model().find("token_embd.weight")->rows()) {}

void Sequence::reset() {
  network_ = make_network(loaded_.model(), loaded_.experts(), backend_, context_);
  tokens_.clear();
}

std::vector<float> Sequence::feed(std::span<const Token> tokens, Logits wanted) {
  if (tokens.size() > room()) {
    fail_usage("{}: {} tokens do not fit in a context of {}; shorten the input", origin_,
               tokens_.size() + tokens.size(), context_);
  }
  for (const Token token : tokens) {
    if (token < vocabulary_size_) continue;
    fail_usage("{}: has no token {}; use ids below {}", origin_, token, vocabulary_size_);
  }
  std::vector<float> logits;
  while (!tokens.empty()) {
    const size_t count = std::min(tokens.size(), kBatchTokens);
    const Activations states = network_->advance(tokens.first(count), tokens_.size());
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(count));
    tokens = tokens.subspan(count);
    if (wanted == Logits::kLast && !tokens.empty()) continue;
    const size_t rows = wanted == Logits::kAll ? count : 1;
    logits.resize(logits.size() + rows * vocabulary_size_);
    backend_.download(network_->logits(states.rows(count - rows, rows)),
                      std::span(logits).last(rows * vocabulary_size_));
  }
  if (find_beyond(logits, kF32.limit)) {
    fail_input("{}: gives logits that are not finite; check it with \"kconv verify --checksums\"",
               origin_);
  }
  return logits;
}

}  // namespace kconv
