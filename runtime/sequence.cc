#include "runtime/sequence.h"

#include "quant/error.h"

namespace kconv {
namespace {

// A long prompt reads each expert once for this many tokens.
constexpr size_t kBatchTokens = 2048;

}  // namespace

Sequence::Sequence(std::shared_ptr<const Engine> engine, size_t context)
    : engine_(std::move(engine)),
      context_(std::min(context, trained_context(engine_->loaded().model()))) {
  reset();
}

void Sequence::reset() {
  tokens_.clear();
  pasts_.clear();
  for (size_t layer = 0; layer < engine_->network().layer_count(); ++layer) {
    pasts_.push_back(engine_->network().make_past(layer, context_));
  }
}

std::vector<float> Sequence::feed(std::span<const Token> tokens, Logits wanted,
                                  const std::function<bool()>& is_cancelled) {
  if (tokens.size() > room()) {
    fail_usage("{}: {} tokens do not fit in a context of {}; shorten the input", engine_->origin(),
               tokens_.size() + tokens.size(), context_);
  }
  std::vector<float> logits;
  for (size_t first = 0; first < tokens.size(); first += kBatchTokens) {
    const size_t count = std::min(kBatchTokens, tokens.size() - first);
    const size_t rows =
        wanted == Logits::kAll ? count : static_cast<size_t>(first + count == tokens.size());
    logits.resize(logits.size() + rows * vocabulary_size());
    if (!feed_batch(tokens.subspan(first, count), std::span(logits).last(rows * vocabulary_size()),
                    is_cancelled)) {
      engine_->backend().take_fault();
      reset();
      return {};
    }
  }
  return logits;
}

bool Sequence::feed_batch(std::span<const Token> tokens, std::span<float> last_logits,
                          const std::function<bool()>& is_cancelled) {
  const Activations states =
      engine_->backend().allocate(tokens.size(), engine_->network().state_width());
  const size_t rows = last_logits.size() / vocabulary_size();
  const View wanted = states.rows(tokens.size() - rows, rows);
  engine_->embed(tokens, tokens_.size(), states);
  for (size_t layer = 0; layer < pasts_.size(); ++layer) {
    if (is_cancelled && is_cancelled()) return false;
    engine_->attend(layer, pasts_[layer], tokens_.size(), states);
    // No later token reads what the last layer makes.
    engine_->feed_forward(layer, layer + 1 < pasts_.size() ? states : wanted);
  }
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  engine_->logits(wanted, last_logits);
  return true;
}

}  // namespace kconv
