// Launching kernels, and what the threads of a warp or a block do together.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "quant/bytes.h"
#include "runtime/cuda/device.h"
#include "runtime/view.h"

#define KCONV_DEVICE __device__ __forceinline__

namespace kconv::gpu {

constexpr unsigned kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
// Every kernel has blocks of this size.
constexpr unsigned kBlockWarps = 4;
constexpr unsigned kBlockThreads = kBlockWarps * kWarp;
// On each processor. Without such a bound, ptxas may spill registers to make room for one more.
constexpr unsigned kFewestBlocks = 4;
// The most blocks that a grid may have in y.
constexpr size_t kMostGridRows = 65535;

struct Grid {
  size_t x;
  size_t y = 1;
  size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(const Device& device, Grid grid, void (*kernel)(Parameters...),
            Arguments... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y));
  config.blockDim = dim3(kBlockThreads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = device.stream();
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

// The block's Grid::shared_bytes.
template <class T>
KCONV_DEVICE T* shared_memory() {
#ifdef __CUDACC__
  extern __shared__ uint4 block_memory[];
#endif
  return reinterpret_cast<T*>(block_memory);
}

KCONV_DEVICE unsigned lane() { return threadIdx.x % kWarp; }
KCONV_DEVICE unsigned warp_in_block() { return threadIdx.x / kWarp; }
KCONV_DEVICE size_t warp_in_grid() { return size_t{blockIdx.x} * kBlockWarps + warp_in_block(); }
KCONV_DEVICE size_t thread_in_grid() { return size_t{blockIdx.x} * kBlockThreads + threadIdx.x; }

// These give every thread the same result.
KCONV_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <class T>
KCONV_DEVICE T warp_max(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const T other = __shfl_xor_sync(kAllLanes, value, distance);
    value = other > value ? other : value;
  }
  return value;
}

constexpr size_t kBlockSumBytes = kBlockWarps * sizeof(float);

// Takes kBlockSumBytes of shared memory.
KCONV_DEVICE float block_sum(float value) {
  auto* sums = shared_memory<float>();
  value = warp_sum(value);
  if (lane() == 0) sums[warp_in_block()] = value;
  __syncthreads();
  float total = 0;
  for (unsigned warp = 0; warp < kBlockWarps; ++warp) total += sums[warp];
  __syncthreads();
  return total;
}

// Vectors count through a token's heads, and then through the tokens.
KCONV_DEVICE float* vector_of(const View& view, unsigned index) {
  const auto heads = static_cast<unsigned>(view.heads);
  return view.at(index / heads, index % heads);
}

KCONV_DEVICE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

template <class Work>
__global__ void each_value_kernel(size_t width, Work work) {
  for (size_t k = size_t{blockIdx.y} * kBlockThreads + threadIdx.x; k < width;
       k += size_t{gridDim.y} * kBlockThreads) {
    work(blockIdx.x, k);
  }
}

// Calls `work(vector, k)` on the device, for every k below the view's width.
template <class Work>
void for_each_value(const Device& device, const View& view, Work work) {
  launch(device,
         {view.tokens * view.heads, std::min(divide_up(view.width, kBlockThreads), kMostGridRows)},
         each_value_kernel<Work>, view.width, work);
}

}  // namespace kconv::gpu
