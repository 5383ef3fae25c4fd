// How many chunks fit in a memory limit.
#pragma once

#include "runtime/eval/layer_pass.h"

namespace kconv {

struct MemoryLimit {
  uint64_t bytes = 4 * kGiB;
  bool is_firm = false;  // otherwise one chunk at a time may take more

  // What may go to each of: weights that are kept decoded, and stores' caches.
  uint64_t share_bytes() const { return bytes / 8; }
};

// Measured and not derived, so that a new architecture needs no formula.
class MemoryPlan {
 public:
  explicit MemoryPlan(const Chunks& chunks) : chunks_(chunks) {}

  // Takes one token through the model, and watches what each step allocates. The states of all the
  // models that are measured are taken to be held at once.
  void measure(const Engine& engine, bool makes_logits);
  // For a model that will also generate, after all its batches.
  void measure_sequence(const Engine& engine, size_t context);
  // For a model that will be probed, which takes three copies of a chunk at least.
  void add_probes(const Engine& engine);
  void add_fixed(uint64_t bytes) { fixed_bytes_ += bytes; }

  // A firm limit with no room for one chunk is a usage error.
  size_t most_chunks(const MemoryLimit& limit) const;
  // Likewise, for batches that are even.
  size_t chunks_per_batch(const MemoryLimit& limit) const;

 private:
  const Chunks& chunks_;
  uint64_t fixed_bytes_ = 0;
  uint64_t working_bytes_ = 0;
  uint64_t step_bytes_ = 0;  // of the largest step that takes a slice of tokens
  uint64_t sequence_bytes_ = 0;
  std::optional<uint64_t> device_bytes_;  // that a GPU has for tokens
  uint64_t state_bytes_ = 0;              // this and the next are for each token
  uint64_t expert_bytes_ = 0;
};

}  // namespace kconv
