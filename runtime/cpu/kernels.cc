#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/kernels.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// A block of dot products whose sums all stay in registers.
template <size_t kInputs, size_t kRows>
HWY_INLINE void dot_block(Vectors inputs, Vectors rows, size_t width, float* out,
                          size_t out_stride) {
  Floats sums[kInputs * kRows];
  for (Floats& sum : sums) sum = splat(0);
  const size_t whole = width - width % hn::Lanes(kFloats);
  for (size_t k = 0; k < whole; k += hn::Lanes(kFloats)) {
#pragma GCC unroll 16
    for (size_t n = 0; n < kInputs * kRows; ++n) {
      sums[n] = hn::MulAdd(hn::LoadU(kFloats, inputs.data + n / kRows * inputs.stride + k),
                           hn::LoadU(kFloats, rows.data + n % kRows * rows.stride + k), sums[n]);
    }
  }
#pragma GCC unroll 16
  for (size_t n = 0; n < kInputs * kRows; ++n) {
    float total = hn::GetLane(hn::SumOfLanes(kFloats, sums[n]));
    for (size_t k = whole; k < width; ++k) {
      total += inputs.data[n / kRows * inputs.stride + k] * rows.data[n % kRows * rows.stride + k];
    }
    out[n / kRows * out_stride + n % kRows] = total;
  }
}

HWY_INLINE Vectors from(Vectors vectors, size_t first) {
  return {vectors.data + first * vectors.stride, vectors.count - first, vectors.stride};
}

template <size_t kInputs>
HWY_INLINE void dot_rows(Vectors inputs, Vectors rows, size_t width, float* out,
                         size_t out_stride) {
  size_t j = 0;
  for (; j + 4 <= rows.count; j += 4) {
    dot_block<kInputs, 4>(inputs, from(rows, j), width, out + j, out_stride);
  }
  for (; j < rows.count; ++j) {
    dot_block<kInputs, 1>(inputs, from(rows, j), width, out + j, out_stride);
  }
}

void dot_all_kernel(Vectors inputs, Vectors rows, size_t width, float* out, size_t out_stride) {
  size_t i = 0;
  for (; i + 3 <= inputs.count; i += 3) {
    dot_rows<3>(from(inputs, i), rows, width, out + i * out_stride, out_stride);
  }
  for (; i < inputs.count; ++i) {
    dot_rows<1>(from(inputs, i), rows, width, out + i * out_stride, out_stride);
  }
}

void scale_by_kernel(float factor, size_t width, float* values) {
  size_t k = 0;
  for (; k + hn::Lanes(kFloats) <= width; k += hn::Lanes(kFloats)) {
    hn::StoreU(hn::Mul(hn::LoadU(kFloats, values + k), splat(factor)), kFloats, values + k);
  }
  for (; k < width; ++k) values[k] *= factor;
}

void add_scaled_kernel(const float* addend, float factor, size_t width, float* sum) {
  size_t k = 0;
  for (; k + hn::Lanes(kFloats) <= width; k += hn::Lanes(kFloats)) {
    hn::StoreU(
        hn::MulAdd(hn::LoadU(kFloats, addend + k), splat(factor), hn::LoadU(kFloats, sum + k)),
        kFloats, sum + k);
  }
  for (; k < width; ++k) sum[k] += factor * addend[k];
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(dot_all_kernel);
HWY_EXPORT(scale_by_kernel);
HWY_EXPORT(add_scaled_kernel);

void dot_all(Vectors inputs, Vectors rows, size_t width, float* out, size_t out_stride) {
  HWY_DYNAMIC_DISPATCH(dot_all_kernel)(inputs, rows, width, out, out_stride);
}

void scale_by(float factor, size_t width, float* values) {
  HWY_DYNAMIC_DISPATCH(scale_by_kernel)(factor, width, values);
}

void add_scaled(const float* addend, float factor, size_t width, float* sum) {
  HWY_DYNAMIC_DISPATCH(add_scaled_kernel)(addend, factor, width, sum);
}

}  // namespace kconv
#endif
