// The layers that carry a state from token to token. Each call does one head or range of channels,
// so that callers can spread them over threads. The contracts are in backend.h.
#pragma once

#include "runtime/backend.h"

namespace kconv {

// `taps` are those of these channels.
void convolve_channels(const float* taps, View history, View values);

void apply_delta_rule_to_head(const DeltaInputs& in, size_t head, float rate, float* state,
                              View out);

}  // namespace kconv
