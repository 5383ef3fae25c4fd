#include "runtime/cuda/kernels/vectors.h"

#include <numbers>

#include "runtime/cuda/kernels/arithmetic.cuh"

namespace kconv::gpu {
namespace {

// With one token a single block does all the work, so each thread keeps several loads under way.
constexpr unsigned kLoads = 8;

template <class Term>
KCONV_DEVICE float sum_over(size_t width, const Term& term) {
  float sum = 0;
#pragma unroll 8
  for (unsigned k = threadIdx.x; k < static_cast<unsigned>(width); k += kBlockThreads) {
    sum += term(k);
  }
  return block_sum(sum);
}

// A block takes a vector, and each thread keeps to its own values, so that it may work in place.
__global__ void normalize_kernel(View in, const float* gain, float epsilon, bool centres,
                                 View out) {
  const float* x = vector_of(in, blockIdx.x);
  const auto width = static_cast<float>(in.width);
  const float mean = centres ? sum_over(in.width, [&](unsigned k) { return x[k]; }) / width : 0;
  const float variance =
      sum_over(in.width, [&](unsigned k) { return (x[k] - mean) * (x[k] - mean); }) / width +
      epsilon;
  // Squares that overflow must not turn the vector into zeros.
  const float scale = 1 / sqrtf(variance) + faults(variance);
  float* to = vector_of(out, blockIdx.x);
  for (unsigned first = threadIdx.x; first < in.width; first += kLoads * kBlockThreads) {
    float results[kLoads] = {};
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      const unsigned k = first + i * kBlockThreads;
      if (k < in.width) results[i] = (x[k] - mean) * scale * gain[k];
    }
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      const unsigned k = first + i * kBlockThreads;
      if (k < in.width) to[k] = results[i];
    }
  }
}

// A block takes a token's stream.
__global__ void score_streams_kernel(View streams, const float* scorer, float epsilon,
                                     float* scores) {
  const float* x = vector_of(streams, blockIdx.x);
  const float squares = sum_over(streams.width, [&](unsigned k) { return x[k] * x[k]; });
  const float dot = sum_over(streams.width, [&](unsigned k) { return x[k] * scorer[k]; });
  if (threadIdx.x == 0) {
    scores[blockIdx.x] = dot / sqrtf(squares / static_cast<float>(streams.width) + epsilon);
  }
}

}  // namespace

void note_non_finite(const Device& device, View values, FaultRecord* fault) {
  for_each_value(device, values, [=] __device__(unsigned vector, size_t k) {
    if (!is_finite(vector_of(values, vector)[k])) atomicExch(&fault->has_lost_values, 1U);
  });
}

void check_finite(const Device& device, View values, uint32_t place, FaultRecord* fault) {
  for_each_value(device, values, [=] __device__(unsigned vector, size_t k) {
    const bool is_first = vector == 0 && k == 0;
    const bool has_lost_values = is_first && atomicExch(&fault->has_lost_values, 0U) != 0;
    if (has_lost_values || !is_finite(vector_of(values, vector)[k])) {
      atomicMin(&fault->first, 2ULL * place);
    }
    if (is_first && atomicExch(&fault->has_overflowed, 0U) != 0) {
      atomicMin(&fault->first, 2ULL * place + 1);
    }
  });
}

void copy(const Device& device, View from, View to) {
  for_each_value(device, from, [=] __device__(unsigned vector, size_t k) {
    vector_of(to, vector)[k] = vector_of(from, vector)[k];
  });
}

void clear(const Device& device, View values) {
  for_each_value(device, values,
                 [=] __device__(unsigned vector, size_t k) { vector_of(values, vector)[k] = 0; });
}

void add(const Device& device, View addend, View sum) {
  for_each_value(device, sum, [=] __device__(unsigned vector, size_t k) {
    vector_of(sum, vector)[k] += vector_of(addend, vector)[k];
  });
}

void add_bias(const Device& device, const float* bias, View sum) {
  for_each_value(device, sum, [=] __device__(unsigned vector, size_t k) {
    vector_of(sum, vector)[k] += bias[k];
  });
}

void gelu(const Device& device, View values) {
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  for_each_value(device, values, [=] __device__(unsigned vector, size_t k) {
    float& x = vector_of(values, vector)[k];
    x *= sigmoid(kSlope * x * (1 + 0.044715F * x * x));
  });
}

void apply_gating(const Device& device, Gating gating, View gate, View up) {
  for_each_value(device, gate, [=] __device__(unsigned vector, size_t k) {
    float& x = vector_of(gate, vector)[k];
    x = gated(gating, x, vector_of(up, vector)[k]);
  });
}

void scale_by_sigmoid(const Device& device, View gate, View values) {
  for_each_value(device, values, [=] __device__(unsigned vector, size_t k) {
    const float x = vector_of(gate, vector)[k];
    vector_of(values, vector)[k] *= sigmoid(x) + faults(x);
  });
}

void rotate(const Device& device, const float* frequencies, size_t pairs, float magnitude,
            bool pairs_halves, size_t first_position, View values) {
  for_each_value(device, values.part(0, pairs), [=] __device__(unsigned vector, size_t k) {
    const size_t position = first_position + vector / values.heads;
    const float angle = static_cast<float>(position) * frequencies[k];
    const float cosine = cosf(angle) * magnitude;
    const float sine = sinf(angle) * magnitude;
    float* pair = vector_of(values, vector) + (pairs_halves ? k : 2 * k);
    const size_t gap = pairs_halves ? pairs : 1;
    const float first = pair[0];
    pair[0] = first * cosine - pair[gap] * sine;
    pair[gap] = first * sine + pair[gap] * cosine;
  });
}

void normalize(const Device& device, View in, const float* gain, float epsilon, bool centres,
               View out) {
  launch(device, {in.tokens * in.heads, 1, kBlockSumBytes}, normalize_kernel, in, gain, epsilon,
         centres, out);
}

void mix_streams(Device& device, View streams, const float* scorer, float epsilon, View out) {
  const std::shared_ptr<float> memory = device.allocate<float>(streams.tokens * streams.heads);
  float* all_scores = memory.get();
  launch(device, {streams.tokens * streams.heads, 1, kBlockSumBytes}, score_streams_kernel, streams,
         scorer, epsilon, all_scores);
  for_each_value(device, out, [=] __device__(unsigned token, size_t k) {
    const float* scores = all_scores + token * streams.heads;
    float peak = -INFINITY;
    for (size_t head = 0; head < streams.heads; ++head) peak = fmaxf(peak, scores[head]);
    float sum = 0;
    float total = 0;
    for (size_t head = 0; head < streams.heads; ++head) {
      const float share = expf(scores[head] - peak);
      sum += share * streams.at(token, head)[k];
      total += share;
    }
    out.at(token)[k] = sum / total;
  });
}

void sum_squares(const Device& device, View values, float* sums) {
  for_each_value(device, values.rows(0, 1), [=] __device__(unsigned head, size_t k) {
    float sum = 0;
    for (size_t token = 0; token < values.tokens; ++token) {
      sum += values.at(token, head)[k] * values.at(token, head)[k];
    }
    sums[head * values.width + k] = sum;
  });
}

}  // namespace kconv::gpu
