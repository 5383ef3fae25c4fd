// Matrices with a step folded in that the model takes at run time. They are computed in F32, in an
// order that no tile or CPU changes. Their native type is the matrix's own float, or else BF16.
#pragma once

#include "convert/graph/tensor.h"

namespace kconv {

// matrix + scale * left * right, where `left` is [rows, rank] and `right` is [rank, columns].
TensorPtr plus_low_rank(TensorPtr matrix, TensorPtr left, TensorPtr right, float scale);

// Each row scaled to the length that `norms`, a matrix of one column, has for it.
TensorPtr with_row_norms(TensorPtr matrix, TensorPtr norms);

// Row `places[i]` becomes row i of `rows`.
TensorPtr with_rows_replaced(TensorPtr matrix, std::vector<uint64_t> places, TensorPtr rows);

// Times Sylvester's Hadamard matrix over the root of its size. The columns are a power of two.
TensorPtr times_hadamard(TensorPtr matrix);

}  // namespace kconv
