// Vectorized F32 arithmetic on one vector. Sums depend on the CPU, within ordinary rounding error.
#pragma once

#include <cmath>
#include <span>

namespace kconv {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void scale_by(float factor, size_t width, float* values);
// sum += factor * addend
void add_scaled(const float* addend, float factor, size_t width, float* sum);
// sum += addend * addend
void add_squares(const float* addend, size_t width, float* sum);

// Of scores * scale. Returns the logarithm of what it divided their exponentials by.
double softmax(std::span<float> scores, float scale);

// The contracts of these are in backend.h.
void normalize_vector(const float* in, std::span<const float> gains, float epsilon, bool centres,
                      float* out);
void gelu_vector(std::span<float> values);
void gate_vector(float gate_cap, float up_cap, const float* up, std::span<float> gate);
void scale_vector_by_sigmoid(const float* gate, std::span<float> values);

}  // namespace kconv
