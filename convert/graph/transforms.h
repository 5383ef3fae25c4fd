// Tensors that rearrange others. Those that move whole rows keep their source's encoding.
#pragma once

#include "convert/graph/tensor.h"

namespace kconv {

// Takes the source's rows in groups of `group_rows`, and from each group the rows `picks`.
TensorPtr pick_rows(TensorPtr source, uint64_t group_rows, std::vector<uint64_t> picks,
                    Shape shape);

// In each group of rows, takes turns between the two halves of the last `count`. RoPE then pairs
// neighbours where it paired the halves.
TensorPtr interleave_halves(TensorPtr source, uint64_t group_rows, uint64_t count);

// Rows `first` to `first + count` of each of `groups` equal groups, as [groups, count, columns].
TensorPtr slice_groups(TensorPtr source, uint64_t groups, uint64_t first, uint64_t count);

// Rows `first` to `first + count`, as a matrix.
TensorPtr slice_rows(TensorPtr source, uint64_t first, uint64_t count);

// The same rows under other leading dimensions.
TensorPtr reshape(TensorPtr source, Shape shape);

// Swaps the last two dimensions.
TensorPtr transpose(TensorPtr source);

// A vector as a matrix of one column, so that its elements can be moved as rows, and back.
TensorPtr as_column(TensorPtr vector);
TensorPtr as_row(TensorPtr column);

// Matrices of one shape, as [parts, rows, columns].
TensorPtr stack(std::vector<TensorPtr> parts);

}  // namespace kconv
