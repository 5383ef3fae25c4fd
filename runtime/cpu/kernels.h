// Vectorized F32 arithmetic. Sums depend on the vector width, within ordinary rounding error.
#pragma once

#include <cstddef>

namespace kconv {

// `count` vectors, each `stride` floats after the one before.
struct Vectors {
  const float* data;
  size_t count;
  size_t stride;
};

// out[i * out_stride + j] = dot(inputs[i], rows[j]), over `width` values.
void dot_all(Vectors inputs, Vectors rows, size_t width, float* out, size_t out_stride);

inline float dot(const float* a, const float* b, size_t width) {
  float sum = 0;
  dot_all({a, 1, 0}, {b, 1, 0}, width, &sum, 0);
  return sum;
}

void scale_by(float factor, size_t width, float* values);

// sum += factor * addend
void add_scaled(const float* addend, float factor, size_t width, float* sum);

}  // namespace kconv
