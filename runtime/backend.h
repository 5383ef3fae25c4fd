// What a device must provide to run a model. Forward passes are written once, against this.
#pragma once

#include <memory>
#include <span>

#include "convert/graph/tensor.h"

namespace kconv {

using Token = uint32_t;

// F32 values in a backend's memory, as `tokens` by `heads` vectors of `width`. Owns nothing, and
// only its backend may follow the pointer.
struct View {
  float* data = nullptr;
  size_t tokens = 0;
  size_t width = 0;
  size_t token_stride = 0;
  size_t heads = 1;
  size_t head_stride = 0;

  float* at(size_t token, size_t head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
  View rows(size_t first, size_t count) const {
    return {at(first), count, width, token_stride, heads, head_stride};
  }
  // The same part of every vector.
  View part(size_t first, size_t count) const {
    return {data + first, tokens, count, token_stride, heads, head_stride};
  }
  // Cuts each token's one vector into equal heads.
  View split(size_t count) const {
    return {data, tokens, width / count, token_stride, count, width / count};
  }
};

// Owns the memory that it views. Its contents start out unspecified.
struct Activations : View {
  std::shared_ptr<void> memory;
};

// A weight tensor in whatever form its backend keeps it.
class DeviceWeight {
 public:
  virtual ~DeviceWeight() = default;
};
using WeightPtr = std::unique_ptr<const DeviceWeight>;

// Each pair of neighbours turns by its frequency times the position.
struct Rotation {
  WeightPtr frequencies;
  float magnitude = 1;
};

// Scores are sigmoids of the router's output. A token takes the best experts by score plus bias,
// from the groups whose two best are best, and weighs them by score alone.
struct RoutedExperts {
  WeightPtr router;
  WeightPtr bias;
  WeightPtr gate, up, down;  // [experts, outputs, inputs]
  size_t used = 0;
  size_t groups = 1;
  size_t used_groups = 1;
  bool normalizes = true;
  float scale = 1;
};

// Operations take effect in the order called. Not thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // The tensor's files must outlive the weight.
  virtual WeightPtr load(TensorPtr tensor) = 0;
  virtual Activations allocate(size_t tokens, size_t width) = 0;
  // `from` has one head.
  virtual void download(View from, std::span<float> to) = 0;
  virtual void copy(View from, View to) = 0;

  virtual void look_up(const DeviceWeight& table, std::span<const Token> rows, View out) = 0;
  // A weight of three dimensions has a matrix for each head.
  virtual void multiply(const DeviceWeight& weight, View in, View out) = 0;
  virtual void add(View addend, View sum) = 0;
  virtual void add_bias(const DeviceWeight& bias, View sum) = 0;
  // Divides by the root mean square, after subtracting the mean if `centres`. May work in place.
  virtual void normalize(View in, const DeviceWeight& gain, float epsilon, bool centres,
                         View out) = 0;
  virtual void gelu(View values) = 0;
  // gate = silu(gate) * up
  virtual void swiglu(View gate, View up) = 0;
  virtual void rotate(const Rotation& rotation, size_t first_position, View values) = 0;
  // Causal. The queries belong to the last tokens of the keys, and runs of query heads share a key
  // head.
  virtual void attend(View queries, View keys, View values, float scale, View out) = 0;
  // Adds the chosen experts' weighted outputs to `sum`.
  virtual void add_experts(const RoutedExperts& experts, View in, View sum) = 0;
};

}  // namespace kconv
