#include "convert/graph/tensor.h"

#include <algorithm>

#include "convert/graph/scratch.h"
#include "quant/error.h"

namespace kconv {
namespace {

void check_range(const Tensor& tensor, const Tile& tile, std::span<const float> values,
                 const Codec& codec) {
  const std::optional<size_t> at = find_beyond(values, codec.limit);
  if (!at || tensor.may_be_infinite()) return;
  const uint64_t row = tile.first_row + *at / tile.column_count;
  const Position position =
      tensor.origin_position({row, tile.first_column + *at % tile.column_count});
  fail_input(
      "{} holds {}, which is too large for {}, at row {}, column {}; choose a type with a wider "
      "range",
      tensor.origin(row), values[*at], codec.name, position.row, position.column);
}

// The blocks that integers repack to start with their scale, in F16. One that has rounded to zero
// would erase its weights.
void check_repacked_scales(const Tensor& tensor, const Tile& tile, const Codec& codec,
                           ReadContext& context, Bytes blocks) {
  constexpr uint16_t kMagnitude = 0x7FFF;
  const uint64_t row_blocks = tile.column_count / codec.block_weights;
  for (size_t block = 0; block < blocks.size() / codec.block_bytes; ++block) {
    if ((load<uint16_t>(&blocks[block * codec.block_bytes]) & kMagnitude) != 0) continue;
    const Tile place{tile.first_row + block / row_blocks, 1,
                     tile.first_column + block % row_blocks * codec.block_weights,
                     codec.block_weights};
    const Scratch values(place.weights());
    tensor.read(place, kF32, context, values.bytes());
    if (!find_beyond(values.floats(), 0)) continue;
    const Position position = tensor.origin_position({place.first_row, place.first_column});
    fail_input(
        "{} has a scale at row {}, column {} that is too small for {} and would become 0; give the "
        "tensor another type with --tensor-type, or use --type BF16",
        tensor.origin(place.first_row), position.row, position.column, codec.name);
  }
}

}  // namespace

Bytes FetchingSource::view(const Extent& extent) const {
  std::unique_ptr<uint8_t[]>& held =
      fetched_[{extent.input, extent.offset_bytes, extent.size_bytes}];
  if (!held) {
    auto bytes = std::make_unique_for_overwrite<uint8_t[]>(extent.size_bytes);
    extent.input->file->read(extent.offset_bytes, {bytes.get(), extent.size_bytes});
    held = std::move(bytes);
  }
  return {held.get(), extent.size_bytes};
}

void read_as(const Tensor& tensor, const Tile& tile, const Codec& codec, ReadContext& context,
             MutableBytes out, std::span<const float> importance, Distortion* distortion,
             const Compensation* compensation) {
  require(out.size() == codec.bytes_for(tile.weights()));
  const bool is_direct = tensor.yields(codec);
  const uint64_t inexact_before = context.inexact_scales;
  if (is_direct) tensor.read(tile, codec, context, out);
  if (context.inexact_scales != inexact_before && !context.rounds_to_zero) {
    check_repacked_scales(tensor, tile, codec, context, out);
  }
  if (is_direct && distortion == nullptr) return;

  const Scratch values(tile.weights());
  tensor.read(tile, kF32, context, values.bytes());
  const Rows rows{values.floats(), importance, compensation};
  if (is_direct) {
    *distortion = measure_distortion(rows, codec, out);
    return;
  }
  check_range(tensor, tile, rows.weights, codec);
  if (distortion != nullptr) {
    *distortion = encode_and_measure(rows, codec, out);
  } else {
    codec.encoder(rows, out);
  }
}

std::vector<float> fetch_values(const Tensor& tensor, const Tile& tile) {
  const FetchingSource source;
  ReadContext context{source};
  std::vector<float> values(tile.weights());
  tensor.read(tile, kF32, context, writable_bytes(std::span(values)));
  return values;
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
