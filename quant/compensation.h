// Error-compensated rounding, as in GPTQ (arXiv:2210.17323) and LDLQ (arXiv:2307.13304): columns
// are rounded in order, and each hands its error on to the later ones whose inputs resemble its
// own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "quant/bytes.h"

namespace kconv {

// Error is carried within a band of consecutive columns, which is a whole number of panels.
inline constexpr size_t kMostBandColumns = 1024;
inline constexpr size_t kPanelColumns = 32;
// Each of a vector's lanes has a row, so fewer than this take as long as this many.
inline constexpr size_t kRowsAtOnce = 16;

// A band's triangle is stored a panel at a time: for each column from the band's first to the
// panel's last, one value for each column of the panel.
constexpr size_t triangle_floats(size_t columns) { return columns * (columns + kPanelColumns) / 2; }
constexpr size_t triangle_place(size_t earlier, size_t later) {
  return triangle_floats(round_down(later, kPanelColumns)) + earlier * kPanelColumns +
         later % kPanelColumns;
}

// How a row is cut. Its triangles are stored one after another.
struct Bands {
  uint64_t columns;
  uint64_t band_columns;  // of all but perhaps the last

  // No block of any type lies in two bands whose width is a multiple of this.
  static constexpr uint64_t step_for(uint64_t columns) {
    return std::gcd<uint64_t, uint64_t>(columns, 256);
  }
  // As even as that allows. `most` is a multiple of 256.
  static constexpr Bands even(uint64_t columns, uint64_t most = kMostBandColumns) {
    return {columns, round_up(divide_up(columns, divide_up(columns, most)), step_for(columns))};
  }

  constexpr uint64_t count() const { return divide_up(columns, band_columns); }
  constexpr uint64_t first_column(uint64_t band) const { return band * band_columns; }
  constexpr uint64_t width(uint64_t band) const {
    return std::min(band_columns, columns - first_column(band));
  }
  constexpr uint64_t first_float(uint64_t band) const {
    return band * triangle_floats(band_columns);
  }
  constexpr uint64_t floats() const {
    return first_float(count() - 1) + triangle_floats(width(count() - 1));
  }
};

// Adds to the panel of a triangle that starts at `first_column` the products of some tokens'
// inputs, which are `stride` apart. Tokens are added one at a time, so it is all one how they are
// batched.
void add_to_panel(const float* inputs, size_t stride, size_t tokens, size_t first_column,
                  float* triangle);

// What the covariance of a band's inputs says about rounding it.
struct Compensation {
  enum class State : uint8_t {
    kFactored,
    kDamped,   // further than usual, since it would not factor
    kDropped,  // it would not factor at all
    kEmpty,    // every input was zero
  };

  State state = State::kEmpty;
  // A triangle: how much of the earlier column's error the later one takes on.
  std::vector<float> shares;
  // A column's squared error costs (its importance + floor) times this, the part of its input that
  // the later columns cannot stand in for.
  std::vector<float> remaining;
  // The same if eight columns are rounded at once, and so cannot help each other.
  std::vector<float> remaining_in_eights;
  float floor = 0;

  bool is_usable() const { return state == State::kFactored || state == State::kDamped; }
};

// `sums` is a triangle of the products of the inputs, summed over `tokens`, and may hold anything.
// `ridge` is added to each input's mean square, as it must be to the importance. The result is the
// same on every CPU.
Compensation factor_covariance(std::vector<float> sums, size_t columns, float tokens, float ridge);

// The most memory that a call takes, with its result.
inline constexpr uint64_t kFactoringBytes = 7 * kMiB;

}  // namespace kconv
