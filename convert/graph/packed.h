// The two encodings that expert files hold, unpacked or repacked in one step. For all the others
// there is coded.h.
#pragma once

#include "convert/graph/tensor.h"
#include "formats/safetensors.h"

namespace kconv {

// From a weight_shape, which is two I32 or I64.
Shape parse_stated_shape(Bytes stored);

// In both, `codes` is a matrix with two weights to a byte, and `scales` has a column for each
// group of weights. Groups are multiples of 32. The stored tensors must outlive the result.

// Symmetric INT4 with float scales. `stated_shape`, if given, is checked as the first row is read.
TensorPtr packed_int4(const StoredTensor& codes, const StoredTensor& scales,
                      const StoredTensor* stated_shape);
// E2M1 with E8M0 scales.
TensorPtr packed_mxfp4(const StoredTensor& codes, const StoredTensor& scales);

}  // namespace kconv
