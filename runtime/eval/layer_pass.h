// Takes many chunks through a model a layer at a time, so that its weights are read once for them
// all and memory follows the tokens.
#pragma once

#include "convert/lanes.h"
#include "runtime/engine.h"
#include "runtime/eval/chunks.h"

namespace kconv {

// Reports the tokens that have been through whole models, counting each layer as its share.
class TokenProgress {
 public:
  TokenProgress(Supervision supervision, std::string_view activity, uint64_t total)
      : supervision_(std::move(supervision)), activity_(activity), total_(total) {}

  // Throws if a stop was asked for.
  void advance(double tokens);

 private:
  Supervision supervision_;
  std::string_view activity_;
  uint64_t total_;
  double done_ = 0;
};

using LayerObserver = std::function<void(size_t layer, View states)>;

// The states of the chunks' tokens after the last layer. `observer` may be empty.
Activations pass_chunks(const Engine& engine, const Chunks& chunks, size_t first, size_t count,
                        const LayerObserver& observer, TokenProgress& progress);

// How many rows of logits are made at a time.
size_t logit_rows(size_t vocabulary_size);

}  // namespace kconv
