#pragma once

#include "quant/small_floats.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are CUDA's
struct __nv_bfloat16 {
  uint16_t bits;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {kconv::to_bf16(value)}; }
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
