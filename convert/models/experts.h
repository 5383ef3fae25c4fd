// A layer's routed experts.
#pragma once

#include "convert/models/decoder.h"

namespace kconv {

// Stacks the modules under `from` + "experts", which may be apart or fused. `gate_shape` is that of
// one expert's gate.
void map_routed_experts(TensorMap& map, const std::string& from, const std::string& to,
                        uint64_t count, const Shape& gate_shape);

// How many there are, and how many a token takes.
void describe_expert_counts(const ModelConfig& config, uint64_t count, Model& model);

}  // namespace kconv
