#include "convert/graph/folded.h"

#include <algorithm>
#include <cmath>

#include "convert/graph/scratch.h"
#include "quant/error.h"

namespace kconv {
namespace {

// About the most floats that each working buffer holds.
constexpr uint64_t kFoldedFloats = 32 * kKiB;

class Folded : public Tensor {
 public:
  explicit Folded(TensorPtr matrix) : Tensor(matrix->shape()), matrix_(std::move(matrix)) {}

  const Codec& exact_codec() const final { return kF32; }
  const Codec& native_codec() const final {
    return matrix_->native_codec().is_float() ? matrix_->native_codec() : kBF16;
  }
  bool yields(const Codec& codec) const final { return codec == kF32; }
  std::string origin(uint64_t row) const final { return matrix_->origin(row); }

  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& context,
            MutableBytes out) const final {
    compute(tile, context, {reinterpret_cast<float*>(out.data()), tile.weights()});
    if (const std::optional<size_t> at = find_non_finite(kF32, out)) {
      fail_input("{} is not finite in row {} once its {} is folded in; download the model again",
                 origin(tile.first_row), tile.first_row + *at / tile.column_count, step());
    }
  }

 protected:
  const Tensor& matrix() const { return *matrix_; }
  virtual std::string_view step() const = 0;
  virtual void compute(const Tile& tile, ReadContext& context, std::span<float> out) const = 0;

 private:
  TensorPtr matrix_;
};

class LowRankSum final : public Folded {
 public:
  LowRankSum(TensorPtr base, TensorPtr left, TensorPtr right, float scale)
      : Folded(std::move(base)), left_(std::move(left)), right_(std::move(right)), scale_(scale) {
    require(left_->rows() == rows() && right_->columns() == columns() && right_->rows() == rank());
  }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    matrix().list_reads(tile, reads);
    left_->list_reads(left_tile(tile), reads);
    right_->list_reads(right_tile(tile), reads);
  }

  std::string describe(const Tile& tile) const override {
    return fmt::format("low_rank({},{},{},{})", matrix().describe(tile),
                       left_->describe(left_tile(tile)), right_->describe(right_tile(tile)),
                       scale_);
  }

 private:
  uint64_t rank() const { return left_->columns(); }
  Tile left_tile(const Tile& tile) const { return {tile.first_row, tile.row_count, 0, rank()}; }
  Tile right_tile(const Tile& tile) const {
    return {0, rank(), tile.first_column, tile.column_count};
  }
  std::string_view step() const override { return "adapter"; }

  void compute(const Tile& tile, ReadContext& context, std::span<float> out) const override {
    matrix().read(tile, kF32, context, writable_bytes(out));
    const uint64_t side = std::max(kColumnStep, round_down(kFoldedFloats / rank(), kColumnStep));
    for (uint64_t row = 0; row < tile.row_count; row += side) {
      for (uint64_t column = 0; column < tile.column_count; column += side) {
        add_product({tile.first_row + row, std::min(side, tile.row_count - row),
                     tile.first_column + column, std::min(side, tile.column_count - column)},
                    context, &out[row * tile.column_count + column], tile.column_count);
      }
    }
  }

  void add_product(const Tile& block, ReadContext& context, float* out, uint64_t stride) const {
    const Scratch left(left_tile(block).weights());
    const Scratch right(right_tile(block).weights());
    left_->read(left_tile(block), kF32, context, left.bytes());
    right_->read(right_tile(block), kF32, context, right.bytes());
    const uint64_t width = block.column_count;
    const float scale = scale_;
    const Scratch space(width);
    float* sums = space.floats().data();
    for (uint64_t row = 0; row < block.row_count; ++row) {
      std::fill_n(sums, width, 0.0F);
      for (uint64_t k = 0; k < rank(); ++k) {
        const float factor = left.floats()[row * rank() + k];
        const float* line = &right.floats()[k * width];
        for (uint64_t i = 0; i < width; ++i) sums[i] += factor * line[i];
      }
      for (uint64_t i = 0; i < width; ++i) out[row * stride + i] += scale * sums[i];
    }
  }

  TensorPtr left_;
  TensorPtr right_;
  float scale_;
};

class ReplacedRows final : public Folded {
 public:
  ReplacedRows(TensorPtr base, std::vector<uint64_t> places, TensorPtr rows)
      : Folded(std::move(base)), places_(std::move(places)), rows_(std::move(rows)) {
    require(rows_->rows() == places_.size() && rows_->columns() == columns());
  }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    matrix().list_reads(tile, reads);
    for_each_row(tile, [&](uint64_t, const Tile& row) { rows_->list_reads(row, reads); });
  }

  std::string describe(const Tile& tile) const override {
    std::string text = "replaced(" + matrix().describe(tile);
    for_each_row(tile, [&](uint64_t place, const Tile& row) {
      text += fmt::format(",{}:{}", place, rows_->describe(row));
    });
    return text + ")";
  }

 private:
  // Visits each new row within the tile, by its place in the tile and its own tile in `rows_`.
  template <class Visit>
  void for_each_row(const Tile& tile, const Visit& visit) const {
    for (size_t i = 0; i < places_.size(); ++i) {
      if (places_[i] < tile.first_row || places_[i] >= tile.end_row()) continue;
      visit(places_[i] - tile.first_row, tile.with_rows(i, 1));
    }
  }
  std::string_view step() const override { return "adapter"; }

  void compute(const Tile& tile, ReadContext& context, std::span<float> out) const override {
    matrix().read(tile, kF32, context, writable_bytes(out));
    for_each_row(tile, [&](uint64_t place, const Tile& row) {
      rows_->read(row, kF32, context,
                  writable_bytes(out.subspan(place * tile.column_count, tile.column_count)));
    });
  }

  std::vector<uint64_t> places_;
  TensorPtr rows_;
};

// Each value depends on the whole of its row.
class RowFunction : public Folded {
 public:
  using Folded::Folded;

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    matrix().list_reads(whole_rows(tile), reads);
  }

 protected:
  Tile whole_rows(const Tile& tile) const {
    return whole().with_rows(tile.first_row, tile.row_count);
  }
  virtual void change(uint64_t row, ReadContext& context, std::span<float> values) const = 0;

 private:
  void compute(const Tile& tile, ReadContext& context, std::span<float> out) const final {
    const uint64_t band_rows = divide_up(kFoldedFloats, columns());
    for (uint64_t first = tile.first_row; first < tile.end_row(); first += band_rows) {
      const Tile band = whole().with_rows(first, std::min(band_rows, tile.end_row() - first));
      const Scratch values(band.weights());
      matrix().read(band, kF32, context, values.bytes());
      for (uint64_t row = first; row < band.end_row(); ++row) {
        const std::span<float> line = values.floats().subspan((row - first) * columns(), columns());
        change(row, context, line);
        std::ranges::copy(line.subspan(tile.first_column, tile.column_count),
                          &out[(row - tile.first_row) * tile.column_count]);
      }
    }
  }
};

class RowNorms final : public RowFunction {
 public:
  RowNorms(TensorPtr base, TensorPtr norms)
      : RowFunction(std::move(base)), norms_(std::move(norms)) {}

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    RowFunction::list_reads(tile, reads);
    norms_->list_reads(norms_tile(tile), reads);
  }
  std::string describe(const Tile& tile) const override {
    return fmt::format("row_norms({},{})", matrix().describe(whole_rows(tile)),
                       norms_->describe(norms_tile(tile)));
  }

 private:
  static Tile norms_tile(const Tile& tile) { return {tile.first_row, tile.row_count, 0, 1}; }
  std::string_view step() const override { return "adapter"; }

  void change(uint64_t row, ReadContext& context, std::span<float> values) const override {
    float norm = 0;
    norms_->read({row, 1, 0, 1}, kF32, context, writable_bytes(std::span(&norm, 1)));
    double squares = 0;
    for (const double value : values) squares += value * value;
    const auto factor = static_cast<float>(norm / std::sqrt(squares));
    for (float& value : values) value *= factor;
  }

  TensorPtr norms_;
};

class HadamardProduct final : public RowFunction {
 public:
  using RowFunction::RowFunction;

  std::string describe(const Tile& tile) const override {
    return fmt::format("hadamard({})", matrix().describe(whole_rows(tile)));
  }

 private:
  std::string_view step() const override { return "rotation"; }

  // The fast Walsh-Hadamard transform.
  void change(uint64_t /*row*/, ReadContext& /*context*/, std::span<float> values) const override {
    for (size_t half = 1; half < values.size(); half *= 2) {
      for (size_t start = 0; start < values.size(); start += 2 * half) {
        for (size_t i = start; i < start + half; ++i) {
          const float other = values[i + half];
          values[i + half] = values[i] - other;
          values[i] += other;
        }
      }
    }
    const float root = std::sqrt(static_cast<float>(values.size()));
    for (float& value : values) value /= root;
  }
};

}  // namespace

TensorPtr plus_low_rank(TensorPtr matrix, TensorPtr left, TensorPtr right, float scale) {
  return std::make_shared<LowRankSum>(std::move(matrix), std::move(left), std::move(right), scale);
}

TensorPtr with_row_norms(TensorPtr matrix, TensorPtr norms) {
  return std::make_shared<RowNorms>(std::move(matrix), std::move(norms));
}

TensorPtr with_rows_replaced(TensorPtr matrix, std::vector<uint64_t> places, TensorPtr rows) {
  return std::make_shared<ReplacedRows>(std::move(matrix), std::move(places), std::move(rows));
}

TensorPtr times_hadamard(TensorPtr matrix) {
  return std::make_shared<HadamardProduct>(std::move(matrix));
}

}  // namespace kconv
