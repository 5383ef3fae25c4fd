// Tensors that are computed from others.
#pragma once

#include "convert/graph/tensor.h"

namespace kconv {

// These take vectors of plain floats, and give F32.
TensorPtr elementwise_product(TensorPtr a, TensorPtr b);
// -exp(x) of the first `size` elements.
TensorPtr negated_exponential(TensorPtr vector, uint64_t size);
TensorPtr reciprocal(TensorPtr vector);

// Each matrix times its factor, in F32.
TensorPtr multiplied_out(Factored parts);

// The digits of the SHA-256 of stored bytes. `name` must outlive the tensor.
TensorPtr sha256_digits(std::string_view name, const Extent& data);

}  // namespace kconv
