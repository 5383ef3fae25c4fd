// Quantizers store experts as linear layers. Some types of model load only stacks of them, and
// transformers would give their experts random weights.
#pragma once

#include <vector>

#include "convert/sources/weights.h"

namespace kconv {

// Joins such layers into the plain model's stacks, or names them so that transformers does.
void stack_experts(const Checkpoint& checkpoint, std::vector<Weight>& weights);

}  // namespace kconv
