#include "runtime/cuda/kernels/recurrence.h"

#include "runtime/cuda/kernels/arithmetic.cuh"

namespace kconv::gpu {
namespace {

// What a step needs of one key channel.
struct Channel {
  float query, key, kept;
};

KCONV_DEVICE float inverse_length(const float* x, size_t width) {
  float squares = 0;
  for (size_t k = lane(); k < width; k += kWarp) squares += x[k] * x[k];
  return 1 / sqrtf(warp_sum(squares) + 1e-6F);
}

// A warp takes a token's head.
__global__ void prepare_channels_kernel(DeltaViews in, Channel* channels) {
  const auto vector = static_cast<unsigned>(warp_in_grid());
  if (vector >= in.keys.tokens * in.keys.heads) return;
  const size_t width = in.keys.width;
  const float* query = vector_of(in.queries, vector);
  const float* key = vector_of(in.keys, vector);
  const float* decay = vector_of(in.decays, vector);
  const float query_scale = inverse_length(query, width) / sqrtf(static_cast<float>(width));
  const float key_scale = inverse_length(key, width);
  const float rate = in.rates[vector % in.keys.heads];
  for (size_t k = lane(); k < width; k += kWarp) {
    channels[vector * width + k] = {query[k] * query_scale, key[k] * key_scale,
                                    expf(in.lowest_log_decay * sigmoid(-rate * decay[k]))};
  }
}

// Value channels never meet, so a warp takes one through all the tokens.
__global__ void delta_rule_kernel(DeltaViews in, const Channel* channels, View state, View out) {
  constexpr unsigned kSteps = kMostDeltaWidth / kWarp;
  const size_t width = in.keys.width;
  const size_t value = warp_in_grid();
  const size_t head = blockIdx.y;
  if (value >= width) return;
  float* stored = state.at(head) + value * width;
  float sums[kSteps];
#pragma unroll
  for (unsigned step = 0; step < kSteps; ++step) {
    const unsigned k = step * kWarp + lane();
    sums[step] = k < width ? stored[k] : 0;
  }
  for (size_t token = 0; token < in.keys.tokens; ++token) {
    const Channel* all = channels + (token * in.keys.heads + head) * width;
    Channel own[kSteps];
    float expected = 0;
#pragma unroll
    for (unsigned step = 0; step < kSteps; ++step) {
      const unsigned k = step * kWarp + lane();
      own[step] = k < width ? all[k] : Channel{};
      sums[step] *= own[step].kept;
      expected += sums[step] * own[step].key;
    }
    const float written = (in.values.at(token, head)[value] - warp_sum(expected)) *
                          sigmoid(in.strengths.at(token)[head]);
    float read = 0;
#pragma unroll
    for (unsigned step = 0; step < kSteps; ++step) {
      sums[step] += written * own[step].key;
      read += sums[step] * own[step].query;
    }
    read = warp_sum(read);
    if (lane() == 0) out.at(token, head)[value] = read;
  }
#pragma unroll
  for (unsigned step = 0; step < kSteps; ++step) {
    const unsigned k = step * kWarp + lane();
    if (k < width) stored[k] = sums[step];
  }
}

}  // namespace

// A thread takes a channel through all the tokens.
void convolve(const Device& device, const float* taps, View history, View values) {
  for_each_value(device, values.rows(0, 1), [=] __device__(unsigned /*vector*/, size_t channel) {
    const size_t earlier = history.tokens;
    const float* own = taps + channel * (earlier + 1);
    for (size_t token = 0; token < values.tokens; ++token) {
      const float value = values.at(token)[channel];
      float sum = own[earlier] * value;
      for (size_t age = 0; age < earlier; ++age) {
        sum += own[age] * history.at(age)[channel];
        history.at(age)[channel] = age + 1 < earlier ? history.at(age + 1)[channel] : value;
      }
      values.at(token)[channel] = sum * sigmoid(sum);
    }
  });
}

void apply_delta_rule(Device& device, const DeltaViews& in, View state, View out) {
  const size_t vectors = in.keys.tokens * in.keys.heads;
  const std::shared_ptr<Channel> channels = device.allocate<Channel>(vectors * in.keys.width);
  launch(device, {divide_up(vectors, kBlockWarps)}, prepare_channels_kernel, in, channels.get());
  launch(device, {divide_up(in.keys.width, kBlockWarps), in.keys.heads}, delta_rule_kernel, in,
         channels.get(), state, out);
}

}  // namespace kconv::gpu
