// Repacks of integers into wider blocks than they need.
#pragma once

#include "convert/graph/tensor.h"

namespace kconv {

// For the parts of a stack. Those that repack to Q4_0, Q5_0 or Q8_0 take the types of the widest
// part, if that is another of these or one that no block type holds. Their values stay the same.
std::vector<TensorPtr> widened_alike(std::vector<TensorPtr> tensors);

}  // namespace kconv
