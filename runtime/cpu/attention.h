// The CPU's ways of carrying information between tokens. Each call does one head or channel range,
// so that callers can spread them over threads. The contracts are in backend.h.
#pragma once

#include <cmath>
#include <vector>

#include "runtime/backend.h"

namespace kconv {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
void softmax(std::span<float> scores, float scale);

// The keys that the token sees, in order.
std::vector<size_t> choose_keys(const KeyChoice& choice, size_t token);

// One query against the keys, which have one head: all of them if `chosen` is empty.
void attend_one(const float* query, View keys, View values, std::span<const size_t> chosen,
                float scale, float* out);

// `taps` are those of these channels.
void convolve_channels(const float* taps, View history, View values);

void apply_delta_rule_to_head(const DeltaInputs& in, size_t head, float rate, float* state,
                              View out);

}  // namespace kconv
