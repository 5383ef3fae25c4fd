// The plain values that a backend's kernels are given, on the host or on a device.
#pragma once

#include <cstddef>

namespace kconv {

// F32 values in a backend's memory, as `tokens` by `heads` vectors of `width`. Owns nothing, and
// only its backend may follow the pointer.
struct View {
  float* data = nullptr;
  size_t tokens = 0;
  size_t width = 0;
  size_t token_stride = 0;
  size_t heads = 1;
  size_t head_stride = 0;

  constexpr float* at(size_t token, size_t head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
  View rows(size_t first, size_t count) const {
    return {at(first), count, width, token_stride, heads, head_stride};
  }
  // The same part of every vector.
  View part(size_t first, size_t count) const {
    return {data + first, tokens, count, token_stride, heads, head_stride};
  }
  View head(size_t index) const { return {at(0, index), tokens, width, token_stride}; }
  // Cuts each token's one vector into equal heads.
  View split(size_t count) const {
    return {data, tokens, width / count, token_stride, count, width / count};
  }
};

// What a gated feed-forward layer makes of its two projections: silu(gate) * up or, with caps,
// Kimi K3's SiTU, which is cap(gate) * sigmoid(gate) * cap(up) for cap(x) = c * tanh(x / c).
struct Gating {
  float gate_cap = 0;  // 0 for SwiGLU
  float up_cap = 0;
};

}  // namespace kconv
