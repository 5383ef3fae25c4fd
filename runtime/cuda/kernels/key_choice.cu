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

// A block takes a token. It finds the lowest rank to keep a bit at a time, which needs no sorting.
__global__ void select_keys_kernel(View all_scores, size_t position, unsigned count,
                                   uint32_t* chosen) {
  const float* scores = all_scores.at(blockIdx.x);
  const auto visible = static_cast<unsigned>(position + blockIdx.x + 1);
  Rank lowest = 0;
  unsigned kept = visible;
  for (Rank bit = Rank{1} << 63; bit != 0 && kept > count; bit >>= 1) {
    unsigned own = 0;
    for (unsigned key = threadIdx.x; key < visible; key += kBlockThreads) {
      own += rank_of(scores[key], key) >= (lowest | bit) ? 1 : 0;
    }
    if (const unsigned above = block_sum(own); above >= count) {
      lowest |= bit;
      kept = above;
    }
  }
  if (warp_in_block() != 0) return;
  uint32_t* next = chosen + size_t{blockIdx.x} * count;
  for (unsigned first = 0; first < visible; first += kWarp) {
    const unsigned key = first + lane();
    const bool is_kept = key < visible && rank_of(scores[key], key) >= lowest;
    const unsigned lanes = __ballot_sync(kAllLanes, is_kept);
    if (is_kept) next[__popc(lanes & ((1U << lane()) - 1))] = key;
    next += __popc(lanes);
  }
}

}  // namespace

ChosenKeys choose_keys(Device& device, View queries, View weights, View keys, size_t count,
                       size_t position) {
  const std::shared_ptr<float> memory = device.allocate<float>(queries.tokens * keys.tokens);
  const View scores{memory.get(), queries.tokens, keys.tokens, keys.tokens};
  ChosenKeys chosen{device.allocate<uint32_t>(queries.tokens * count), count};
  launch(device, {divide_up(keys.tokens, kBlockWarps), queries.tokens}, score_keys_kernel, queries,
         weights, keys, position, scores);
  launch(device, {queries.tokens, 1, kBlockSumBytes}, select_keys_kernel, scores, position,
         static_cast<unsigned>(count), chosen.keys.get());
  return chosen;
}

}  // namespace kconv::gpu
