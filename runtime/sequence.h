#pragma once

#include <vector>

#include "runtime/loaded_model.h"
#include "runtime/models/network.h"

namespace kconv {

// One run of tokens through a model, fed a few at a time.
class Sequence {
 public:
  enum class Logits : uint8_t { kLast, kAll };

  static size_t trained_context(const Model& model);

  // Has room for `context` tokens. The model and the backend must outlive it.
  Sequence(const LoadedModel& loaded, Backend& backend, size_t context);

  size_t vocabulary_size() const { return vocabulary_size_; }
  size_t context() const { return context_; }
  size_t room() const { return context_ - tokens_.size(); }
  // All that have been fed. They cannot be taken back one by one, since some layers keep only a
  // sum.
  std::span<const Token> tokens() const { return tokens_; }
  void reset();
  // Returns the logits that follow the last token, or a row after each one.
  std::vector<float> feed(std::span<const Token> tokens, Logits wanted = Logits::kLast);

 private:
  const LoadedModel& loaded_;
  std::string origin_;
  Backend& backend_;
  size_t context_;
  std::unique_ptr<Network> network_;
  size_t vocabulary_size_;
  std::vector<Token> tokens_;
};

}  // namespace kconv
