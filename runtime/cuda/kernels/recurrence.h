// Kimi Delta Attention. The meanings are those of Backend's functions.
#pragma once

#include "runtime/cuda/device.h"
#include "runtime/view.h"

namespace kconv::gpu {

// The most channels of a head, whose state a warp keeps in registers.
inline constexpr size_t kMostDeltaWidth = 256;

struct DeltaViews {
  View queries, keys, values, decays;
  const float* rates;
  float lowest_log_decay;
  View strengths;
};

void convolve(const Device& device, const float* taps, View history, View values);
// A head's state is [value channels, key channels].
void apply_delta_rule(Device& device, const DeltaViews& in, View state, View out);

}  // namespace kconv::gpu
