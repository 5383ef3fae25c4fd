#include "runtime/cpu/kernels.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/kernels.cc"
#include <hwy/foreach_target.h>

// These follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>

#include "runtime/cpu/row_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Within these bounds neither the result nor its inverse is subnormal, which some CPUs are slow at.
HWY_INLINE Floats exponential(Floats x) { return hn::Exp(kFloats, clamp(x, -60, 60)); }
HWY_INLINE Floats times_sigmoid(Floats value, Floats x) {
  return value / (splat(1) + exponential(hn::Neg(x)));
}
HWY_INLINE Floats capped(Floats x, float cap) {
  return cap > 0 ? splat(cap) * hn::Tanh(kFloats, x / splat(cap)) : x;
}
// NaN where x is not finite and otherwise 0, for where a clamp would hide it.
HWY_INLINE Floats faults(Floats x) { return x * splat(0); }

void scale_by_kernel(float factor, size_t width, float* values) {
  for (size_t k = 0; k < width; k += kLanes) {
    store_some(load_some(values + k, width - k) * splat(factor), values + k, width - k);
  }
}

void add_scaled_kernel(const float* addend, float factor, size_t width, float* sum) {
  for (size_t k = 0; k < width; k += kLanes) {
    store_some(
        hn::MulAdd(load_some(addend + k, width - k), splat(factor), load_some(sum + k, width - k)),
        sum + k, width - k);
  }
}

void add_squares_kernel(const float* addend, size_t width, float* sum) {
  for (size_t k = 0; k < width; k += kLanes) {
    const Floats x = load_some(addend + k, width - k);
    store_some(hn::MulAdd(x, x, load_some(sum + k, width - k)), sum + k, width - k);
  }
}

double softmax_kernel(std::span<float> scores, float scale) {
  const size_t width = scores.size();
  Floats peaks = splat(scores[0]);
  size_t whole = 0;
  for (; whole + kLanes <= width; whole += kLanes) {
    peaks = hn::Max(peaks, hn::LoadU(kFloats, &scores[whole]));
  }
  float peak = hn::GetLane(hn::MaxOfLanes(kFloats, peaks));
  for (size_t k = whole; k < width; ++k) peak = std::max(peak, scores[k]);

  // A vocabulary has too many small terms for one sum of floats.
  constexpr size_t kStep = 64 * kLanes;
  double total = 0;
  for (size_t first = 0; first < width; first += kStep) {
    Floats sums = splat(0);
    for (size_t k = first; k < std::min(first + kStep, width); k += kLanes) {
      const Floats x = (load_some(&scores[k], width - k) - splat(peak)) * splat(scale);
      const Floats term = exponential(x) + faults(x);
      store_some(term, &scores[k], width - k);
      sums = sums + (k < whole ? term : hn::IfThenElseZero(hn::FirstN(kFloats, width - k), term));
    }
    total += sum_of_lanes(sums);
  }
  scale_by_kernel(static_cast<float>(1 / total), width, scores.data());
  return double{peak} * scale + std::log(total);
}

void normalize_vector_kernel(const float* in, std::span<const float> gains, float epsilon,
                             bool centres, float* out) {
  const size_t width = gains.size();
  Floats sums = splat(0);
  for (size_t k = 0; centres && k < width; k += kLanes) sums = sums + load_some(in + k, width - k);
  const Floats mean = splat(sum_of_lanes(sums) / static_cast<float>(width));
  Floats squares = splat(0);
  for (size_t k = 0; k < width; k += kLanes) {
    const Floats x = hn::IfThenElseZero(hn::FirstN(kFloats, std::min(width - k, kLanes)),
                                        load_some(in + k, width - k) - mean);
    squares = hn::MulAdd(x, x, squares);
  }
  // Squares that overflow must not turn the vector into zeros.
  const Floats variance = splat(sum_of_lanes(squares) / static_cast<float>(width) + epsilon);
  const Floats scale = splat(1) / hn::Sqrt(variance) + faults(variance);
  for (size_t k = 0; k < width; k += kLanes) {
    store_some((load_some(in + k, width - k) - mean) * scale * load_some(&gains[k], width - k),
               out + k, width - k);
  }
}

void gelu_vector_kernel(std::span<float> values) {
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  for (size_t k = 0; k < values.size(); k += kLanes) {
    const Floats x = load_some(&values[k], values.size() - k);
    store_some(times_sigmoid(x, x * hn::MulAdd(x * x, splat(0.044715F * kSlope), splat(kSlope))),
               &values[k], values.size() - k);
  }
}

void gate_vector_kernel(float gate_cap, float up_cap, const float* up, std::span<float> gate) {
  for (size_t k = 0; k < gate.size(); k += kLanes) {
    const Floats x = load_some(&gate[k], gate.size() - k);
    const Floats y = load_some(up + k, gate.size() - k);
    store_some(times_sigmoid(capped(x, gate_cap) * capped(y, up_cap), x) + faults(x + y), &gate[k],
               gate.size() - k);
  }
}

void scale_vector_by_sigmoid_kernel(const float* gate, std::span<float> values) {
  for (size_t k = 0; k < values.size(); k += kLanes) {
    const Floats x = load_some(gate + k, values.size() - k);
    store_some(times_sigmoid(load_some(&values[k], values.size() - k), x) + faults(x), &values[k],
               values.size() - k);
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(scale_by_kernel);
void scale_by(float factor, size_t width, float* values) {
  HWY_DYNAMIC_DISPATCH(scale_by_kernel)(factor, width, values);
}

HWY_EXPORT(add_scaled_kernel);
void add_scaled(const float* addend, float factor, size_t width, float* sum) {
  HWY_DYNAMIC_DISPATCH(add_scaled_kernel)(addend, factor, width, sum);
}

HWY_EXPORT(add_squares_kernel);
void add_squares(const float* addend, size_t width, float* sum) {
  HWY_DYNAMIC_DISPATCH(add_squares_kernel)(addend, width, sum);
}

HWY_EXPORT(softmax_kernel);
double softmax(std::span<float> scores, float scale) {
  return HWY_DYNAMIC_DISPATCH(softmax_kernel)(scores, scale);
}

HWY_EXPORT(normalize_vector_kernel);
void normalize_vector(const float* in, std::span<const float> gains, float epsilon, bool centres,
                      float* out) {
  HWY_DYNAMIC_DISPATCH(normalize_vector_kernel)(in, gains, epsilon, centres, out);
}

HWY_EXPORT(gelu_vector_kernel);
void gelu_vector(std::span<float> values) { HWY_DYNAMIC_DISPATCH(gelu_vector_kernel)(values); }

HWY_EXPORT(gate_vector_kernel);
void gate_vector(float gate_cap, float up_cap, const float* up, std::span<float> gate) {
  HWY_DYNAMIC_DISPATCH(gate_vector_kernel)(gate_cap, up_cap, up, gate);
}

HWY_EXPORT(scale_vector_by_sigmoid_kernel);
void scale_vector_by_sigmoid(const float* gate, std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(scale_vector_by_sigmoid_kernel)(gate, values);
}

}  // namespace kconv
#endif
