// Functions of one value that several kernels use.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "runtime/cuda/kernels/threads.cuh"

namespace kconv::gpu {

KCONV_DEVICE float from_f16_bits(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}
KCONV_DEVICE float from_bf16_bits(uint32_t bits) { return __uint_as_float(bits << 16); }

// NaN where x is not finite and otherwise 0, for where a function would hide it.
KCONV_DEVICE float faults(float x) { return x * 0.0F; }
KCONV_DEVICE bool is_finite(float x) { return faults(x) == 0; }

KCONV_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
KCONV_DEVICE float capped(float x, float cap) { return cap > 0 ? cap * tanhf(x / cap) : x; }
KCONV_DEVICE float gated(const Gating& gating, float gate, float up) {
  return capped(gate, gating.gate_cap) * capped(up, gating.up_cap) * sigmoid(gate) +
         faults(gate + up);
}

// Orders values from NaN up to infinity, and equal ones by falling index. No rank is 0 or all ones.
using Rank = unsigned long long;
KCONV_DEVICE Rank rank_of(float value, unsigned index) {
  const uint32_t bits = __float_as_uint(value >= -INFINITY ? value + 0.0F : -INFINITY);
  return Rank{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~index;
}
KCONV_DEVICE unsigned index_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

}  // namespace kconv::gpu
