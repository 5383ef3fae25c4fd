// The meanings are those of Backend's functions.
#pragma once

#include "runtime/cuda/kernels/vectors.h"

namespace kconv::gpu {

enum class CacheType : uint8_t { kF32, kF16, kBF16, kQ8_0 };

// Each head's vectors lie together, in the order of the tokens. Zeros pad each to a multiple of
// four.
struct Cache {
  uint8_t* data;
  CacheType type;
  float limit;  // the largest magnitude that the type holds
  size_t tokens, heads, width, vector_bytes;

  constexpr uint8_t* vector(size_t head, size_t position) const {
    return data + (head * tokens + position) * vector_bytes;
  }
};

// Values beyond the limit are lost, and noted in `fault`.
void remember(const Device& device, View from, size_t position, const Cache& cache,
              FaultRecord* fault);

// For each token, the keys that it sees, in order: `count` of them, or all if there are fewer.
struct ChosenKeys {
  std::shared_ptr<uint32_t> keys;  // null if every token sees all
  size_t count = 0;
};

ChosenKeys choose_keys(Device& device, View queries, View weights, View keys, size_t count,
                       size_t position);

void attend(Device& device, View queries, size_t position, const Cache& keys, const Cache& values,
            float scale, size_t window, const ChosenKeys& chosen, View out);

}  // namespace kconv::gpu
