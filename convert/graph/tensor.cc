#include "convert/graph/tensor.h"

#include <algorithm>

#include "convert/graph/scratch.h"
#include "quant/error.h"

namespace kconv {

void read_as(const Tensor& tensor, const Tile& tile, const Codec& codec, ReadContext& context,
             MutableBytes out) {
  require(out.size() == codec.bytes_for(tile.weights()));
  if (tensor.yields(codec)) {
    tensor.read(tile, codec, context, out);
    return;
  }
  const Scratch values(tile.weights());
  tensor.read(tile, kF32, context, values.bytes());
  if (const std::optional<size_t> at = find_beyond(values.floats(), codec.limit)) {
    fail_input("{} holds {}, which is too large for {}; choose a type with a wider range",
               tensor.origin(tile.first_row + *at / tile.column_count), values.floats()[*at],
               codec.name);
  }
  codec.encode(values.floats(), out);
}

std::vector<Tile> cut_tile(const Tile& tile, uint64_t most_weights) {
  constexpr uint64_t kLargestBlock = 256;
  require(most_weights % kLargestBlock == 0);
  std::vector<Tile> runs;
  if (tile.weights() == 0) return runs;
  const auto even_step = [](uint64_t total, uint64_t most) {
    return divide_up(total, divide_up(total, most));
  };
  const bool is_long = tile.column_count > most_weights;
  const uint64_t rows = is_long ? 1 : even_step(tile.row_count, most_weights / tile.column_count);
  const uint64_t columns = round_up(even_step(tile.column_count, most_weights), kLargestBlock);
  for (uint64_t row = tile.first_row; row < tile.end_row(); row += rows) {
    for (uint64_t column = 0; column < tile.column_count; column += columns) {
      runs.push_back({row, std::min(rows, tile.end_row() - row), tile.first_column + column,
                      std::min(columns, tile.column_count - column)});
    }
  }
  return runs;
}

}  // namespace kconv
