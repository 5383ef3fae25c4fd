// Matrix products in F32. Sums depend on the CPU, within ordinary rounding error.
#pragma once

#include "quant/codec.h"

namespace kconv {

// `count` vectors, each `stride` floats after the one before.
struct Vectors {
  const float* data;
  size_t count;
  size_t stride;

  const float* at(size_t index) const { return data + index * stride; }
  Vectors from(size_t first) const { return {at(first), count - first, stride}; }
};

// Where the results for input i go.
struct Outputs {
  float* data;
  size_t stride;

  float* at(size_t index) const { return data + index * stride; }
  Outputs from(size_t first, size_t column = 0) const { return {at(first) + column, stride}; }
};

// Rows of a matrix as they are stored, one after another, at any address.
struct StoredRows {
  const Codec& codec;
  const uint8_t* data;
  size_t count;
  size_t width;
  const uint8_t* end;  // bytes up to here may be read

  size_t row_bytes() const { return codec.bytes_for(width); }
};

// multiply_rows() is fastest with a multiple of this many rows.
inline constexpr size_t kPanelRows = 64;

// out[i][j] = inputs[i] . rows[j], summed in an order that depends on the width alone.
void multiply_rows(Vectors inputs, Vectors rows, size_t width, Outputs out);

// The same but for the order, and faster for a few inputs. The rows are F32, F16 or BF16.
void dot_rows(Vectors inputs, const StoredRows& rows, Outputs out);
void dot_rows(Vectors inputs, Vectors rows, size_t width, Outputs out);
inline constexpr size_t kMostDotInputs = 4;

// out[i] += the sum over j of shares[i][j] * rows[j]. Reads up to kPanelRows floats past a row.
void add_combined_rows(Vectors shares, Vectors rows, size_t width, Outputs out);

inline float dot(const float* a, const float* b, size_t width) {
  float sum = 0;
  dot_rows({a, 1, 0}, {b, 1, 0}, width, {&sum, 0});
  return sum;
}

}  // namespace kconv
