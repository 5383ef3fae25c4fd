// The indexer of sparse attention: a score for every key, and then the best few.
#include "runtime/cuda/kernels/arithmetic.cuh"
#include "runtime/cuda/kernels/attention.h"

namespace kconv::gpu {
namespace {

// A warp takes a token's key.
__global__ void score_keys_kernel(View queries, View weights, View keys, size_t position,
                                  View scores) {
  const size_t token = blockIdx.y;
  const size_t key = warp_in_grid();
  if (key > position + token) return;
  float score = 0;
  for (size_t head = 0; head < queries.heads; ++head) {
    float dot = 0;
    for (size_t k = lane(); k < keys.width; k += kWarp) {
      dot += queries.at(token, head)[k] * keys.at(key)[k];
    }
    dot = warp_sum(dot);
    score += weights.at(token)[head] * (dot < 0 ? 0 : dot);
  }
  if (lane() == 0) scores.at(token)[key] = score;
}

constexpr unsigned kDigits = 256;

// The lowest of the `count` highest ranks, or anything between it and the next. It is found a byte
// at a time, by counting, which needs no sorting.
KCONV_DEVICE Rank lowest_kept(const float* scores, unsigned visible, unsigned count) {
  auto* counts = shared_memory<unsigned>();
  Rank lowest = 0;
  unsigned candidates = visible;  // that start as `lowest` does; `count` of them are still wanted
  for (int shift = 56; shift >= 0 && candidates > count; shift -= 8) {
    for (unsigned digit = threadIdx.x; digit < kDigits; digit += kBlockThreads) counts[digit] = 0;
    __syncthreads();
#pragma unroll 8
    for (unsigned key = threadIdx.x; key < visible; key += kBlockThreads) {
      const Rank digit = (rank_of(scores[key], key) ^ lowest) >> shift;
      if (digit < kDigits) atomicAdd(&counts[digit], 1U);
    }
    __syncthreads();
    unsigned digit = kDigits - 1;
    while (counts[digit] < count) count -= counts[digit--];
    candidates = counts[digit];
    lowest |= Rank{digit} << shift;
    __syncthreads();
  }
  return lowest;
}

// A block takes a token, and each thread lists a range of its keys.
__global__ void select_keys_kernel(View all_scores, size_t position, unsigned count,
                                   uint32_t* chosen) {
  const float* scores = all_scores.at(blockIdx.x);
  const auto visible = static_cast<unsigned>(position + blockIdx.x + 1);
  const Rank lowest = lowest_kept(scores, visible, count);
  const auto step = static_cast<unsigned>(divide_up(visible, kBlockThreads));
  const auto for_each_kept = [&](const auto& use) {
    for (unsigned key = threadIdx.x * step; key < (threadIdx.x + 1) * step && key < visible;
         ++key) {
      if (rank_of(scores[key], key) >= lowest) use(key);
    }
  };
  unsigned own = 0;
  for_each_kept([&](unsigned /*key*/) { ++own; });
  auto* counts = shared_memory<unsigned>();
  counts[threadIdx.x] = own;
  __syncthreads();
  uint32_t* next = chosen + size_t{blockIdx.x} * count;
  for (unsigned earlier = 0; earlier < threadIdx.x; ++earlier) next += counts[earlier];
  for_each_kept([&](unsigned key) { *next++ = key; });
}

}  // namespace

ChosenKeys choose_keys(Device& device, View queries, View weights, View keys, size_t count,
                       size_t position) {
  const std::shared_ptr<float> memory = device.allocate<float>(queries.tokens * keys.tokens);
  const View scores{memory.get(), queries.tokens, keys.tokens, keys.tokens};
  ChosenKeys chosen{device.allocate<uint32_t>(queries.tokens * count), count};
  launch(device, {divide_up(keys.tokens, kBlockWarps), queries.tokens}, score_keys_kernel, queries,
         weights, keys, position, scores);
  launch(device, {queries.tokens, 1, kDigits * sizeof(unsigned)}, select_keys_kernel, scores,
         position, static_cast<unsigned>(count), chosen.keys.get());
  return chosen;
}

}  // namespace kconv::gpu
