#pragma once

#include <map>

#include "runtime/eval/embeddings.h"
#include "runtime/eval/memory_plan.h"

namespace kconv {

// What shows how two models differ besides their logits. All of it comes from the first chunk.
struct Traces {
  static constexpr size_t kContinuations = 5;

  static size_t prompt_length(const Chunks& chunks) {
    return std::min<size_t>(32, chunks.length / 2);
  }
  static size_t continuation_length(const Chunks& chunks) {
    return std::min<size_t>(16, chunks.length / 2);
  }
  static std::vector<Token> prompt(const Chunks& chunks, size_t index);

  // Of the state, for each layer and token.
  std::vector<float> sketches;
  // The greedy tokens after each prompt, end tokens included.
  std::vector<Token> continuations;
};

// For each layer with experts, which of them a scored position chose. Another token's experts move
// the scores only through attention, and in the last layer not at all.
using ExpertCoverage = std::map<uint32_t, std::vector<bool>>;

// One model's answers on some chunks, which are asked for in order.
class Predictions {
 public:
  virtual ~Predictions() = default;

  virtual size_t vocabulary_size() const = 0;
  virtual size_t layer_count() const = 0;
  virtual void plan(MemoryPlan& plan, bool has_traces) = 0;
  virtual void start_batch(size_t first_chunk, size_t count, TokenProgress& progress) = 0;
  // Whole rows, from the chunk's scored position `first`.
  virtual void logits(size_t chunk, size_t first, std::span<float> out) = 0;
  virtual void end_batches() {}
  virtual ExpertCoverage coverage() const { return {}; }
  // After that, if they were planned.
  virtual Traces traces(TokenProgress& progress) = 0;
};

// The arguments must outlive the result.
std::unique_ptr<Predictions> predict_with(const LoadedModel& loaded, Backend& backend,
                                          const Chunks& chunks);

}  // namespace kconv
