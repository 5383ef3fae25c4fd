// How far a tensor's values may be from the source's, when its encoder is not known.
#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <string>

#include "convert/sources/weights.h"

namespace kconv {

// Errors are root mean squares, relative to that of the source's values unless they say otherwise.
struct Tolerance {
  static constexpr double kNearZeros = 0.9;  // zeros have an error of 1

  std::string_view type;
  uint64_t block_weights;
  double run_error;  // of many rows together
  double row_error;
  double block_error;
  double unrelated_error = kNearZeros;  // of a block whose signs are not the source's
  double negligible = 0;                // an absolute error that the range of the scales explains
  double least_kept = INFINITY;         // a weight that no encoder of the type rounds to zero
  // Where one scale may serve many blocks, its step as a share of the largest weight.
  double shared_step = 0;
  bool has_row_scales = false;  // so the largest weight that counts is the row's own
  bool compensates = false;     // a block may carry the errors of the rest of its row
  bool ignores_offset = false;  // errors are relative to the values' spread

  static Tolerance of(const Codec& codec, const Tensor& source);
  static Tolerance of(const Weight& weight, const Tensor& source);
};

struct Excess {
  uint64_t row;  // among those judged
  std::string description;
};

// The first place in these rows that no encoder of the type would have written.
std::optional<Excess> find_excess(const Tolerance& tolerance, std::span<const float> expected,
                                  std::span<const float> found, uint64_t columns);

}  // namespace kconv
