// Launches, and what device code may use.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are CUDA's
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned first = 1, unsigned second = 1) : x(first), y(second) {}
  unsigned x, y;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx, gridDim;
// In place of an `extern __shared__` array.
inline uint4* block_memory;

namespace stand_in {
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
// Gives each lane what every lane passed.
const std::array<uint64_t, 32>& exchange(unsigned mask, uint64_t value);
}  // namespace stand_in

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return stand_in::launch(*config, [=] { kernel(arguments...); });
}

void __syncthreads(stand_in::Site site = stand_in::Site::current());
void __syncwarp(stand_in::Site site = stand_in::Site::current());

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = stand_in::exchange(mask, bits)[threadIdx.x % 32 ^ distance];
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned atomicAdd(unsigned* word, unsigned value) {
  return std::exchange(*word, *word + value);
}
inline unsigned atomicExch(unsigned* word, unsigned value) { return std::exchange(*word, value); }
inline unsigned long long atomicMin(unsigned long long* word, unsigned long long value) {
  return std::exchange(*word, std::min(*word, value));
}

inline uint4 __ldcs(const uint4* from) { return *from; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float2int_rn(float value) {
  return std::isfinite(value) ? static_cast<int>(std::lrint(value)) : 0;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> shift % 32);
}

namespace stand_in {
template <class Byte>
unsigned from_bytes(const Byte& byte) {
  unsigned word = 0;
  for (unsigned k = 0; k < 4; ++k) word |= static_cast<unsigned>(byte(k) & 255) << 8 * k;
  return word;
}
}  // namespace stand_in

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  return stand_in::from_bytes(
      [&](unsigned k) { return (uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * k & 7); });
}
inline unsigned __vadd4(unsigned a, unsigned b) {
  return stand_in::from_bytes([&](unsigned k) { return (a >> 8 * k) + (b >> 8 * k); });
}
inline unsigned __vsetgtu4(unsigned a, unsigned b) {
  return stand_in::from_bytes(
      [&](unsigned k) { return (a >> 8 * k & 255) > (b >> 8 * k & 255) ? 1U : 0U; });
}
inline int __dp4a(int a, int b, int sum) {
  for (unsigned k = 0; k < 4; ++k) {
    sum += static_cast<int8_t>(a >> 8 * k) * static_cast<int8_t>(b >> 8 * k);
  }
  return sum;
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
