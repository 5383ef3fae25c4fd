#pragma once

#include "quant/small_floats.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are CUDA's
struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half half) { return half.bits; }

inline float __half2float(__half half) { return kconv::from_f16(half.bits); }
inline __half __float2half_rn(float value) { return {kconv::to_f16(value)}; }
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
