#pragma once

#include <vector>

#include "runtime/engine.h"

namespace kconv {

// One run of tokens through a model, fed a few at a time.
class Sequence {
 public:
  enum class Logits : uint8_t { kLast, kAll };

  // Has room for `context` tokens, or as many as the model was made for. The model and the backend
  // must outlive it.
  Sequence(const LoadedModel& loaded, Backend& backend, size_t context)
      : Sequence(std::make_shared<Engine>(loaded, backend), context) {}
  Sequence(std::shared_ptr<const Engine> engine, size_t context);

  size_t vocabulary_size() const { return engine_->network().vocabulary_size(); }
  size_t context() const { return context_; }
  size_t room() const { return context_ - tokens_.size(); }
  // All that have been fed. They cannot be taken back one by one, since some layers keep only a
  // sum.
  std::span<const Token> tokens() const { return tokens_; }
  void reset();
  // Returns the logits that follow the last token, or a row after each one. After a failure the
  // sequence must be reset. `is_cancelled` is asked between layers; if it is true, the sequence is
  // reset and there are no logits.
  std::vector<float> feed(std::span<const Token> tokens, Logits wanted = Logits::kLast,
                          const std::function<bool()>& is_cancelled = {});

 private:
  // False if it was cancelled.
  bool feed_batch(std::span<const Token> tokens, std::span<float> last_logits,
                  const std::function<bool()>& is_cancelled);

  std::shared_ptr<const Engine> engine_;
  size_t context_;
  std::vector<Past> pasts_;
  std::vector<Token> tokens_;
};

}  // namespace kconv
