// How far blocks are from the weights that they were made of.
#pragma once

#include "quant/codec.h"

namespace kconv {

// Sums of squares. The weighted ones count each column by its importance, and are zero without any.
struct Distortion {
  double error = 0;
  double energy = 0;  // of the weights themselves
  double weighted_error = 0;
  double weighted_energy = 0;

  Distortion& operator+=(const Distortion& other);
  bool operator==(const Distortion&) const = default;

  // The root mean square of the errors over that of the weights; 0 if the weights are all zero.
  double relative_rms() const;
  double weighted_relative_rms() const;
};

// Decodes `blocks` and compares them with `rows`. The sums are the same on every CPU. With an
// importance, rows must be a multiple of 32 weights long.
Distortion measure_distortion(const Rows& rows, const Codec& codec, Bytes blocks);

// Encodes and then measures. With a compensation, the weighted error is what is left once the
// columns' errors have cancelled.
Distortion encode_and_measure(Rows rows, const Codec& codec, MutableBytes blocks);

}  // namespace kconv
