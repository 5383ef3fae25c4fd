#include "quant/compensation.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "quant/error.h"
#include "quant/floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/compensation.cc"
#include <hwy/foreach_target.h>

#include "quant/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Gaussian elimination from the last row up, sixteen rows at a time. With H = U D U' and U unit
// upper triangular, the matrix starts with H below and on its diagonal and zeros above, and ends
// with U's inverse above.
class Elimination {
 public:
  static constexpr size_t kRows = kProductSums;

  Elimination(float* matrix, size_t stride, std::span<float> pivots)
      : matrix_(matrix), stride_(stride), pivots_(pivots), factors_(pivots.size() * kRows) {}

  // False if a pivot is below its value on entry.
  bool run() {
    for (size_t end = pivots_.size(); end > 0; end -= kRows) {
      subtract_finished_rows(end - kRows);
      if (!finish_rows(end - kRows)) return false;
    }
    return true;
  }

 private:
  float* row(size_t index) const { return matrix_ + index * stride_; }

  void subtract_finished_rows(size_t first) {
    const size_t size = pivots_.size();
    const size_t end = first + kRows;
    if (end == size) return;
    for (size_t k = end; k < size; ++k) {
      for (size_t t = 0; t < kRows; ++t) {
        factors_[(k - end) * kRows + t] = -row(k)[first + t] / pivots_[k];
      }
    }
    for (size_t column = 0; column < size; column += kLanes) {
      std::array<Floats, kRows> sums;
      for (size_t t = 0; t < kRows; ++t) sums[t] = hn::LoadU(kFloats, row(first + t) + column);
      const size_t stop = column < end ? size : round_up(column + 1, kRows);
      add_products({row(end) + column, stride_}, {factors_.data(), kRows}, stop - end, sums.data());
      for (size_t t = 0; t < kRows; ++t) hn::StoreU(sums[t], kFloats, row(first + t) + column);
    }
  }

  bool finish_rows(size_t first) {
    std::array<std::array<float, kRows>, kRows> corner;
    for (size_t t = 0; t < kRows; ++t) {
      for (size_t u = 0; u < kRows; ++u) {
        corner[t][u] = std::exchange(row(first + t)[first + u], t == u ? 1.0F : 0.0F);
      }
    }
    for (size_t t = kRows; t-- > 0;) {
      const float pivot = corner[t][t];
      if (std::isnan(pivot) || pivot < pivots_[first + t]) return false;
      pivots_[first + t] = pivot;
      for (size_t u = 0; u < t; ++u) {
        const float factor = -corner[t][u] / pivot;
        for (size_t v = 0; v <= u; ++v) corner[u][v] += factor * corner[t][v];
        add_row(row(first + t), factor, row(first + u));
      }
    }
    return true;
  }

  void add_row(const float* from, float factor, float* to) const {
    for (size_t column = 0; column < pivots_.size(); column += kLanes) {
      hn::StoreU(
          fused(hn::LoadU(kFloats, from + column), splat(factor), hn::LoadU(kFloats, to + column)),
          kFloats, to + column);
    }
  }

  float* matrix_;
  size_t stride_;
  std::span<float> pivots_;
  std::vector<float> factors_;
};

void add_panel(const float* inputs, size_t stride, size_t tokens, size_t panel, float* triangle) {
  for (size_t earlier = 0; earlier < panel + kPanelColumns; earlier += kProductSums) {
    for (size_t later = panel; later < panel + kPanelColumns; later += kLanes) {
      float* place = triangle + triangle_place(earlier, later);
      std::array<Floats, kProductSums> sums;
      for (size_t t = 0; t < kProductSums; ++t) {
        sums[t] = hn::LoadU(kFloats, place + t * kPanelColumns);
      }
      add_products({inputs + later, stride}, {inputs + earlier, stride}, tokens, sums.data());
      for (size_t t = 0; t < kProductSums; ++t) {
        hn::StoreU(sums[t], kFloats, place + t * kPanelColumns);
      }
    }
  }
}

bool eliminate(float* matrix, size_t stride, std::span<float> pivots) {
  return Elimination(matrix, stride, pivots).run();
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(add_panel);
HWY_EXPORT(eliminate);

namespace {

// Rows start on cache lines, and a line more than their length keeps them out of the same sets.
class SquareMatrix {
 public:
  explicit SquareMatrix(size_t size)
      : stride_(size + kLineFloats),
        memory_(std::make_unique_for_overwrite<float[]>((size + 1) * stride_)),
        start_(
            &memory_[-reinterpret_cast<uintptr_t>(memory_.get()) / sizeof(float) % kLineFloats]) {}

  float* operator[](size_t row) const { return start_ + row * stride_; }
  size_t stride() const { return stride_; }

 private:
  static constexpr size_t kLineFloats = 16;

  size_t stride_;
  std::unique_ptr<float[]> memory_;
  float* start_;
};

void load_lower_half(std::span<const float> sums, size_t columns, float scale,
                     const SquareMatrix& matrix) {
  for (size_t panel = 0; panel < columns; panel += kPanelColumns) {
    for (size_t earlier = 0; earlier < panel + kPanelColumns; ++earlier) {
      const float* values = &sums[triangle_place(earlier, panel)];
      for (size_t i = 0; i < kPanelColumns; ++i) {
        matrix[panel + i][earlier] = values[i] * scale;
      }
    }
  }
  for (size_t row = 0; row < columns; ++row) {
    std::fill(matrix[row] + row + 1, matrix[row] + columns, 0.0F);
  }
}

void store_shares(const SquareMatrix& inverse, size_t columns, std::span<float> shares) {
  for (size_t panel = 0; panel < columns; panel += kPanelColumns) {
    for (size_t earlier = 0; earlier < panel + kPanelColumns; ++earlier) {
      float* values = &shares[triangle_place(earlier, panel)];
      for (size_t i = 0; i < kPanelColumns; ++i) {
        values[i] = earlier < panel + i ? -inverse[earlier][panel + i] : 0;
      }
    }
  }
}

// What an error of 1 costs, with the errors that it causes in the rest of its eight columns.
float cost_in_eights(std::span<const float> shares, std::span<const float> pivots, size_t column) {
  std::array<float, 8> errors{1};
  float cost = pivots[column];
  for (size_t i = 1; (column + i) % 8 != 0; ++i) {
    for (size_t j = 0; j < i; ++j) {
      errors[i] += errors[j] * shares[triangle_place(column + j, column + i)];
    }
    cost += pivots[column + i] * errors[i] * errors[i];
  }
  return cost;
}

float median_of(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

void add_to_panel(const float* inputs, size_t stride, size_t tokens, size_t first_column,
                  float* triangle) {
  HWY_DYNAMIC_DISPATCH(add_panel)(inputs, stride, tokens, first_column, triangle);
}

Compensation factor_covariance(std::vector<float> sums, size_t columns, float tokens, float ridge) {
  using enum Compensation::State;
  require(columns <= kMostBandColumns && sums.size() == triangle_floats(columns));
  std::vector<float> diagonal(columns);
  for (size_t i = 0; i < columns; ++i) diagonal[i] = sums[triangle_place(i, i)];
  if (find_beyond(sums, 0x1p120F) || std::ranges::min(diagonal) < 0) return {kDropped};
  const float largest = std::ranges::max(diagonal) + ridge * tokens;
  if (tokens < 1 || largest < 0x1p-100F || largest == ridge * tokens) return {kEmpty};

  // Without a floor, an input that the text hardly used would be asked to absorb any error.
  const float scale = 1 / largest;
  const float floor = std::max((0.02F * median_of(diagonal) + ridge * tokens) * scale, 0x1p-26F);
  for (float& square : diagonal) square = square * scale + floor;

  // The fewer the tokens, the more of what looks like correlation is chance.
  float damping = 0.003F + 0.5F * static_cast<float>(columns) / tokens;
  const SquareMatrix matrix(columns);
  std::vector<float> pivots(columns);
  for (int attempt = 0; attempt < 3; ++attempt, damping *= 10) {
    load_lower_half(sums, columns, scale, matrix);
    for (size_t i = 0; i < columns; ++i) {
      matrix[i][i] = diagonal[i] * (1 + damping);
      pivots[i] = diagonal[i] * damping / 2;  // half of the least that a true covariance gives
    }
    if (!HWY_DYNAMIC_DISPATCH(eliminate)(matrix[0], matrix.stride(), pivots)) continue;

    store_shares(matrix, columns, sums);
    if (find_beyond(sums, 0x1p30F)) break;
    Compensation result{.state = attempt == 0 ? kFactored : kDamped,
                        .shares = std::move(sums),
                        .floor = std::max(floor * largest / tokens - ridge, 0.0F)};
    for (size_t i = 0; i < columns; ++i) {
      const float whole = diagonal[i] * (1 + damping);
      result.remaining.push_back(pivots[i] / whole);
      result.remaining_in_eights.push_back(cost_in_eights(result.shares, pivots, i) / whole);
    }
    return result;
  }
  return {kDropped};
}

}  // namespace kconv
#endif
