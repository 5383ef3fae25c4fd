// Kernels on activations. Their meanings are those of Backend's functions.
#pragma once

#include "runtime/cuda/device.h"
#include "runtime/view.h"

namespace kconv::gpu {

// On the device: where values were first not finite.
struct FaultRecord {
  // Twice the place, and one more if it only overflowed a cache.
  unsigned long long first = ~0ULL;
  // Since the last check, which will take the blame.
  uint32_t has_lost_values = 0;
  uint32_t has_overflowed = 0;
};

void note_non_finite(const Device& device, View values, FaultRecord* fault);
void check_finite(const Device& device, View values, uint32_t place, FaultRecord* fault);

// Over the tokens, for each head in turn.
void sum_squares(const Device& device, View values, float* sums);

void copy(const Device& device, View from, View to);
void clear(const Device& device, View values);
void add(const Device& device, View addend, View sum);
void add_bias(const Device& device, const float* bias, View sum);
void gelu(const Device& device, View values);
void apply_gating(const Device& device, Gating gating, View gate, View up);
void scale_by_sigmoid(const Device& device, View gate, View values);
void rotate(const Device& device, const float* frequencies, size_t pairs, float magnitude,
            bool pairs_halves, size_t first_position, View values);
void normalize(const Device& device, View in, const float* gain, float epsilon, bool centres,
               View out);
void mix_streams(Device& device, View streams, const float* scorer, float epsilon, View out);

}  // namespace kconv::gpu
