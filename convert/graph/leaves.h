// Tensors that hold their values as they are: in a file, or in memory.
#pragma once

#include <string_view>

#include "convert/graph/tensor.h"

namespace kconv {

// Which stored values are searched for NaN and infinity as they are read. Blocks have to be decoded
// for that, even where they are only copied.
enum class Checks : uint8_t { kNone, kFloats, kFloatsAndBlocks };

// `name` must outlive the tensor.
TensorPtr stored_tensor(std::string_view name, const Codec& codec, Shape shape, const Extent& data,
                        Checks checks = Checks::kFloats);
// Bytes that are only ever copied.
TensorPtr stored_bytes(std::string_view name, const Extent& data);

TensorPtr literal_tensor(const Codec& codec, Shape shape, std::string bytes);
TensorPtr literal_bytes(std::string bytes);
TensorPtr literal_floats(std::span<const float> values);

std::string origin_of(std::string_view name, const Extent& data);

// Calls `use(extent, weights_before)` on each contiguous run of a tile, for a row-major matrix that
// has `unit_bytes` for every `unit_weights`. The tile's edges must fall between units.
template <class Use>
void for_each_run(const Extent& data, uint64_t columns, uint64_t unit_weights, uint64_t unit_bytes,
                  const Tile& tile, Use use) {
  const uint64_t run_rows = tile.column_count == columns ? tile.row_count : 1;
  const uint64_t run_bytes = run_rows * tile.column_count / unit_weights * unit_bytes;
  for (uint64_t row = 0; row < tile.row_count; row += run_rows) {
    const uint64_t first = (tile.first_row + row) * columns + tile.first_column;
    use(data.part(first / unit_weights * unit_bytes, run_bytes), row * tile.column_count);
  }
}

}  // namespace kconv
