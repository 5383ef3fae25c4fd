#include "convert/graph/transforms.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "convert/graph/scratch.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A tensor whose every row is a row of some other tensor.
class RowView : public Tensor {
 public:
  using Tensor::Tensor;

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const final {
    for_each_stretch(tile, [&](const Tensor& source, const Tile& part, uint64_t) {
      source.list_reads(part, reads);
    });
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const final {
    for_each_stretch(tile, [&](const Tensor& source, const Tile& part, uint64_t weights_before) {
      source.read(part, codec, context,
                  out.subspan(codec.bytes_for(weights_before), codec.bytes_for(part.weights())));
    });
  }

  std::string describe(const Tile& tile) const final {
    std::string text = "rows(";
    const Tensor* previous = nullptr;
    for_each_stretch(tile, [&](const Tensor& source, const Tile& part, uint64_t) {
      if (std::exchange(previous, &source) != &source) text += source.describe(part);
      text += fmt::format(" {}+{}", part.first_row, part.row_count);
    });
    return text + ")";
  }

  std::string origin(uint64_t row) const final {
    const Stretch stretch = locate(row, 1);
    return stretch.source.origin(stretch.first_row);
  }
  Position origin_position(const Position& position) const final {
    const Stretch stretch = locate(position.row, 1);
    return stretch.source.origin_position({stretch.first_row, position.column});
  }

 protected:
  struct Stretch {
    const Tensor& source;
    uint64_t first_row;
    uint64_t row_count;
  };
  // Where `row` comes from, and how many rows from there on, up to `most`, follow it in order.
  virtual Stretch locate(uint64_t row, uint64_t most) const = 0;

 private:
  template <class Use>
  void for_each_stretch(const Tile& tile, Use use) const {
    for (uint64_t done = 0; done < tile.row_count;) {
      const Stretch stretch = locate(tile.first_row + done, tile.row_count - done);
      use(stretch.source, tile.with_rows(stretch.first_row, stretch.row_count),
          done * tile.column_count);
      done += stretch.row_count;
    }
  }
};

class PickedRows final : public RowView {
 public:
  PickedRows(TensorPtr source, uint64_t group_rows, std::vector<uint64_t> picks, Shape shape)
      : RowView(std::move(shape)),
        source_(std::move(source)),
        group_rows_(group_rows),
        picks_(std::move(picks)) {
    require(columns() == source_->columns() &&
            rows() == source_->rows() / group_rows_ * picks_.size());
  }

  const Codec& exact_codec() const override { return source_->exact_codec(); }
  const Codec& native_codec() const override { return source_->native_codec(); }
  bool yields(const Codec& codec) const override { return source_->yields(codec); }
  const Coding* uniform_coding() const override { return source_->uniform_coding(); }
  std::optional<Factored> factored() const override {
    const Shape& from = source_->shape();
    const bool keeps_matrices = shape().size() == from.size() &&
                                (from.size() == 2 || (from.size() == 3 && group_rows_ == from[1]));
    std::optional<Factored> parts = keeps_matrices ? source_->factored() : std::nullopt;
    if (parts) parts->blocks = pick_rows(parts->blocks, group_rows_, picks_, shape());
    return parts;
  }

 private:
  uint64_t source_row(uint64_t row) const {
    return row / picks_.size() * group_rows_ + picks_[row % picks_.size()];
  }

  Stretch locate(uint64_t row, uint64_t most) const override {
    const uint64_t first = source_row(row);
    uint64_t count = 1;
    while (count < most && source_row(row + count) == first + count) ++count;
    return {*source_, first, count};
  }

  TensorPtr source_;
  uint64_t group_rows_;
  std::vector<uint64_t> picks_;
};

class RowRange final : public RowView {
 public:
  RowRange(TensorPtr source, uint64_t first, uint64_t count)
      : RowView({count, source->columns()}), source_(std::move(source)), first_(first) {
    require(first + count <= source_->rows());
  }

  const Codec& exact_codec() const override { return source_->exact_codec(); }
  const Codec& native_codec() const override { return source_->native_codec(); }
  bool yields(const Codec& codec) const override { return source_->yields(codec); }

 private:
  Stretch locate(uint64_t row, uint64_t most) const override {
    return {*source_, first_ + row, most};
  }

  TensorPtr source_;
  uint64_t first_;
};

class Stack final : public RowView {
 public:
  explicit Stack(std::vector<TensorPtr> parts)
      : RowView({parts.size(), parts.front()->rows(), parts.front()->columns()}),
        parts_(std::move(parts)) {
    for (const Codec& codec : kCodecs) {
      const auto yields_it = [&](const TensorPtr& part) { return part->yields(codec); };
      if (std::all_of(parts_.begin(), parts_.end(), yields_it)) yielded_.push_back(&codec);
    }
  }

  const Codec& exact_codec() const override { return shared(&Tensor::exact_codec); }
  const Codec& native_codec() const override { return shared(&Tensor::native_codec); }
  std::optional<Factored> factored() const override {
    std::vector<TensorPtr> blocks;
    std::vector<TensorPtr> factors;
    for (const TensorPtr& part : parts_) {
      const std::optional<Factored> pair = part->factored();
      if (!pair) return std::nullopt;
      blocks.push_back(pair->blocks);
      factors.push_back(pair->factors);
    }
    return Factored{stack(std::move(blocks)),
                    as_row(reshape(stack(std::move(factors)), {parts_.size(), 1}))};
  }
  bool yields(const Codec& codec) const override {
    return std::any_of(yielded_.begin(), yielded_.end(),
                       [&](const Codec* yielded) { return *yielded == codec; });
  }

 private:
  const Codec& shared(const Codec& (Tensor::*codec_of)() const) const {
    const Codec& first = (*parts_.front().*codec_of)();
    const auto agrees = [&](const TensorPtr& part) { return (*part.*codec_of)() == first; };
    return std::ranges::all_of(parts_, agrees) ? first : kF32;
  }

  Stretch locate(uint64_t row, uint64_t most) const override {
    const uint64_t part_rows = shape()[1];
    return {*parts_[row / part_rows], row % part_rows, std::min(most, part_rows - row % part_rows)};
  }

  std::vector<TensorPtr> parts_;
  std::vector<const Codec*> yielded_;
};

// Decodes whole rows for any tile, since a transpose asks for fewer columns than a large block has.
class DecodedRows final : public Tensor {
 public:
  explicit DecodedRows(TensorPtr source) : Tensor(source->shape()), source_(std::move(source)) {}

  const Codec& exact_codec() const override { return kF32; }
  bool yields(const Codec& codec) const override { return codec == kF32; }
  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    source_->list_reads(rows_of(tile), reads);
  }
  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& context,
            MutableBytes out) const override {
    const Scratch values(rows_of(tile).weights());
    source_->read(rows_of(tile), kF32, context, values.bytes());
    const uint64_t row_bytes = kF32.bytes_for(tile.column_count);
    for (uint64_t row = 0; row < tile.row_count; ++row) {
      std::memcpy(&out[row * row_bytes], &values.floats()[row * columns() + tile.first_column],
                  row_bytes);
    }
  }
  std::string describe(const Tile& tile) const override { return source_->describe(tile); }
  std::string origin(uint64_t row) const override { return source_->origin(row); }
  Position origin_position(const Position& position) const override {
    return source_->origin_position(position);
  }

 private:
  Tile rows_of(const Tile& tile) const { return whole().with_rows(tile.first_row, tile.row_count); }

  TensorPtr source_;
};

Shape swap_last_two(Shape shape) {
  std::swap(shape.back(), shape.at(shape.size() - 2));
  return shape;
}

// Takes its bounds by value, since a store of bytes would make the compiler load them again.
template <class Element>
void gather(const uint8_t* from, uint64_t stride, uint64_t count, uint8_t* to) {
  for (uint64_t i = 0; i < count; ++i) {
    store(to + i * sizeof(Element), load<Element>(from + i * stride * sizeof(Element)));
  }
}

// Blocks do not survive a transpose, so this goes through floats, or through bare codes.
class Transposed final : public Tensor {
 public:
  explicit Transposed(TensorPtr source)
      : Tensor(swap_last_two(source->shape())), source_(std::move(source)) {}

  const TensorPtr& source() const { return source_; }

  const Codec& exact_codec() const override {
    return source_->exact_codec().is_float() ? source_->exact_codec() : kF32;
  }
  const Codec& native_codec() const override {
    return source_->native_codec().is_float() ? source_->native_codec() : kF32;
  }
  bool yields(const Codec& codec) const override { return codec == kF32; }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    for_each_matrix(tile, [&](const Tile& part) { source_->list_reads(source_tile(part), reads); });
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    constexpr uint64_t kBandRows = 32;
    for_each_matrix(tile, [&](const Tile& part) {
      const Tile from = source_tile(part);
      const uint64_t skipped = part.first_row % source_->columns() - from.first_column;
      uint8_t* to = &out[codec.bytes_for((part.first_row - tile.first_row) * tile.column_count)];
      for (uint64_t first = 0; first < from.row_count; first += kBandRows) {
        const Tile band =
            from.with_rows(from.first_row + first, std::min(kBandRows, from.row_count - first));
        const Scratch values(band.weights());
        source_->read(band, codec, context, values.bytes().first(codec.bytes_for(band.weights())));
        for (uint64_t row = 0; row < part.row_count; ++row) {
          (codec == kF32 ? gather<float>
                         : gather<uint8_t>)(&values.bytes()[codec.bytes_for(skipped + row)],
                                            band.column_count, band.row_count,
                                            to + codec.bytes_for(row * tile.column_count + first));
        }
      }
    });
  }

  std::string describe(const Tile& tile) const override {
    std::string text = "transpose(";
    for_each_matrix(tile, [&](const Tile& part) { text += source_->describe(source_tile(part)); });
    return text + ")";
  }
  std::string origin(uint64_t row) const override {
    return source_->origin(row / source_->columns() * columns());
  }
  Position origin_position(const Position& position) const override {
    const uint64_t matrix = position.row / source_->columns();
    return source_->origin_position(
        {matrix * columns() + position.column, position.row % source_->columns()});
  }

 private:
  template <class Use>
  void for_each_matrix(const Tile& tile, Use use) const {
    for (uint64_t row = tile.first_row; row < tile.end_row();) {
      const uint64_t end = std::min(round_up(row + 1, source_->columns()), tile.end_row());
      use(tile.with_rows(row, end - row));
      row = end;
    }
  }

  // The mirror image of a tile within one matrix, widened to columns that the source can give.
  Tile source_tile(const Tile& part) const {
    const uint64_t matrix = part.first_row / source_->columns();
    const uint64_t row = part.first_row % source_->columns();
    const uint64_t first = round_down(row, kColumnStep);
    const uint64_t end = std::min(round_up(row + part.row_count, kColumnStep), source_->columns());
    return {matrix * columns() + part.first_column, part.column_count, first, end - first};
  }

  TensorPtr source_;
};

}  // namespace

TensorPtr pick_rows(TensorPtr source, uint64_t group_rows, std::vector<uint64_t> picks,
                    Shape shape) {
  return std::make_shared<PickedRows>(std::move(source), group_rows, std::move(picks),
                                      std::move(shape));
}

TensorPtr interleave_halves(TensorPtr source, uint64_t group_rows, uint64_t count) {
  std::vector<uint64_t> picks(group_rows);
  std::iota(picks.begin(), picks.end(), 0);
  const uint64_t first = group_rows - count;
  for (uint64_t row = 0; row < count; ++row) {
    picks[first + row] = first + row % 2 * count / 2 + row / 2;
  }
  Shape shape = source->shape();
  return pick_rows(std::move(source), group_rows, std::move(picks), std::move(shape));
}

TensorPtr slice_groups(TensorPtr source, uint64_t groups, uint64_t first, uint64_t count) {
  std::vector<uint64_t> picks(count);
  std::iota(picks.begin(), picks.end(), first);
  const uint64_t group_rows = source->rows() / groups;
  Shape shape{groups, count, source->columns()};
  return pick_rows(std::move(source), group_rows, std::move(picks), std::move(shape));
}

TensorPtr slice_rows(TensorPtr source, uint64_t first, uint64_t count) {
  return std::make_shared<RowRange>(std::move(source), first, count);
}

TensorPtr transpose(TensorPtr source) {
  // Undoing one gives back blocks that can be repacked.
  if (const auto* earlier = dynamic_cast<const Transposed*>(source.get())) return earlier->source();
  if (kColumnStep % source->exact_codec().block_weights != 0) {
    source = std::make_shared<DecodedRows>(std::move(source));
  }
  return std::make_shared<Transposed>(std::move(source));
}

TensorPtr reshape(TensorPtr source, Shape shape) {
  return pick_rows(std::move(source), 1, {0}, std::move(shape));
}

TensorPtr as_column(TensorPtr vector) {
  const uint64_t size = vector->columns();
  return transpose(reshape(std::move(vector), {1, size}));
}

TensorPtr as_row(TensorPtr column) {
  const uint64_t size = column->rows();
  return reshape(transpose(std::move(column)), {size});
}

TensorPtr stack(std::vector<TensorPtr> parts) { return std::make_shared<Stack>(std::move(parts)); }

}  // namespace kconv
