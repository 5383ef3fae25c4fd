#include "runtime/cuda/kernels/vectors.h"

#include <numbers>

#include "runtime/cuda/kernels/arithmetic.cuh"

namespace kconv::gpu {
namespace {

// A block takes a vector, and each thread keeps to its own values, so that it may work in place.
__global__ void normalize_kernel(View in, const float* gain, float epsilon, bool centres,
                                 View out) {
  const float* x = vector_of(in, blockIdx.x);
  const auto width = static_cast<float>(in.width);
  float mean = 0;
  if (centres) {
    for (size_t k = threadIdx.x; k < in.width; k += kBlockThreads) mean += x[k];
    mean = block_sum(mean) / width;
  }
  float squares = 0;
  for (size_t k = threadIdx.x; k < in.width; k += kBlockThreads) {
    squares += (x[k] - mean) * (x[k] - mean);
  }
  // Squares that overflow must not turn the vector into zeros.
  const float variance = block_sum(squares) / width + epsilon;
  const float scale = 1 / sqrtf(variance) + faults(variance);
  float* to = vector_of(out, blockIdx.x);
  for (size_t k = threadIdx.x; k < in.width; k += kBlockThreads) {
    to[k] = (x[k] - mean) * scale * gain[k];
  }
}

// The output is the average of the streams so far.
__global__ void mix_streams_kernel(View streams, const float* scorer, float epsilon, View out) {
  float* mixed = out.at(blockIdx.x);
  float peak = -INFINITY;
  float total = 0;
  for (size_t head = 0; head < streams.heads; ++head) {
    const float* stream = streams.at(blockIdx.x, head);
    float squares = 0;
    float dot = 0;
    for (size_t k = threadIdx.x; k < out.width; k += kBlockThreads) {
      squares += stream[k] * stream[k];
      dot += stream[k] * scorer[k];
    }
    const float mean_square = block_sum(squares) / static_cast<float>(out.width);
    const float score = block_sum(dot) / sqrtf(mean_square + epsilon);
    const float earlier = total * expf(peak - fmaxf(peak, score));
    peak = fmaxf(peak, score);
    const float share = expf(score - peak);
    total = earlier + share;
    for (size_t k = threadIdx.x; k < out.width; k += kBlockThreads) {
      mixed[k] = ((head == 0 ? 0 : earlier * mixed[k]) + share * stream[k]) / total;
    }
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
            size_t first_position, View values) {
  for_each_value(device, values.part(0, pairs), [=] __device__(unsigned vector, size_t k) {
    const size_t position = first_position + vector / values.heads;
    const float angle = static_cast<float>(position) * frequencies[k];
    const float cosine = cosf(angle) * magnitude;
    const float sine = sinf(angle) * magnitude;
    float* pair = vector_of(values, vector) + 2 * k;
    const float even = pair[0];
    pair[0] = even * cosine - pair[1] * sine;
    pair[1] = even * sine + pair[1] * cosine;
  });
}

void normalize(const Device& device, View in, const float* gain, float epsilon, bool centres,
               View out) {
  launch(device, {in.tokens * in.heads, 1, kBlockSumBytes}, normalize_kernel, in, gain, epsilon,
         centres, out);
}

void mix_streams(const Device& device, View streams, const float* scorer, float epsilon, View out) {
  launch(device, {streams.tokens, 1, kBlockSumBytes}, mix_streams_kernel, streams, scorer, epsilon,
         out);
}

}  // namespace kconv::gpu
