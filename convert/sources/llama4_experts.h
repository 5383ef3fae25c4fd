// Quantizers store Llama 4's experts as linear layers, which transformers loads only while the
// config says that they are quantized.
#pragma once

#include <vector>

#include "convert/sources/weights.h"

namespace kconv {

// Joins such layers into the plain model's stacks, of [experts, inputs, outputs].
void stack_llama4_experts(const Checkpoint& checkpoint, std::vector<Weight>& weights);

}  // namespace kconv
