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
  // For what an earlier run did.
  void skip(double tokens) { done_ += tokens; }

 private:
  Supervision supervision_;
  std::string_view activity_;
  uint64_t total_;
  double done_ = 0;
};

using LayerObserver = std::function<void(size_t layer, View states)>;

// The states of the chunks' tokens before the first layer.
Activations embed_chunks(const Engine& engine, const Chunks& chunks, size_t first, size_t count);
// Takes such states on, from before `first_layer` to after the last. `observer` may be empty.
void pass_layers(const Engine& engine, size_t chunk_length, View states, size_t first_layer,
                 const LayerObserver& observer, TokenProgress& progress);
// Both in turn.
Activations pass_chunks(const Engine& engine, const Chunks& chunks, size_t first, size_t count,
                        const LayerObserver& observer, TokenProgress& progress);

// How many rows of logits are made at a time.
size_t logit_rows(size_t vocabulary_size);

}  // namespace kconv
