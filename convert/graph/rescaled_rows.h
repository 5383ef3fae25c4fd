#pragma once

#include "convert/graph/tensor.h"

namespace kconv {

// Divides the rows into equal bands, and multiplies each by its factor. Integer codes stay as they
// are, and their blocks' scales take the factor.
TensorPtr rescale_rows(TensorPtr source, std::vector<float> factors);

}  // namespace kconv
