// The one matrix product that compensation needs. Included once per target.
#if defined(KCONV_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_PRODUCTS_INL_H
#undef KCONV_PRODUCTS_INL_H
#else
#define KCONV_PRODUCTS_INL_H
#endif

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

inline constexpr size_t kProductSums = 16;

struct Strided {
  const float* data;
  size_t stride;
};

// sums[t] += vectors[k] * factors[k][t], for each k below `count` in order.
HWY_INLINE void add_products(Strided vectors, Strided factors, size_t count, Floats* sums) {
  constexpr size_t kHeld = kLanes == 16 ? 16 : 8;  // in half of the registers
  for (size_t first = 0; first < kProductSums; first += kHeld) {
    Floats held[kHeld];
#pragma GCC unroll 16
    for (size_t t = 0; t < kHeld; ++t) held[t] = sums[first + t];
    for (size_t k = 0; k < count; ++k) {
      const Floats vector = hn::LoadU(kFloats, vectors.data + k * vectors.stride);
      const float* row = factors.data + k * factors.stride + first;
#pragma GCC unroll 16
      for (size_t t = 0; t < kHeld; ++t) held[t] = fused(vector, splat(row[t]), held[t]);
    }
#pragma GCC unroll 16
    for (size_t t = 0; t < kHeld; ++t) sums[first + t] = held[t];
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
