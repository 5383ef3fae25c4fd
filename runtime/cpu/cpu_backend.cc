#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "convert/executor/lanes.h"
#include "convert/graph/scratch.h"
#include "runtime/cpu/cpu_weight.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/routing.h"

namespace kconv {
namespace {

// Rows are decoded in tiles that stay in a core's cache while every token uses them.
constexpr size_t kTileWeights = 16 * kKiB;

void softmax(std::span<float> scores, float scale) {
  const float peak = *std::max_element(scores.begin(), scores.end());
  float total = 0;
  for (float& score : scores) {
    score = std::exp((score - peak) * scale);
    total += score;
  }
  for (float& score : scores) score /= total;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(size_t threads) : pool_(threads) {}

  WeightPtr load(TensorPtr tensor) override {
    return std::make_unique<CpuWeight>(std::move(tensor));
  }

  Activations allocate(size_t tokens, size_t width) override {
    std::shared_ptr<float[]> memory = std::make_unique_for_overwrite<float[]>(tokens * width);
    return {{memory.get(), tokens, width, width}, memory};
  }

  void download(View from, std::span<float> to) override {
    copy(from, {to.data(), from.tokens, from.width, from.width});
  }

  void copy(View from, View to) override {
    for_each_vector(from, [&](size_t token, size_t head) {
      std::copy_n(from.at(token, head), from.width, to.at(token, head));
    });
  }

  void look_up(const DeviceWeight& table, std::span<const Token> rows, View out) override {
    for_each_vector(out, [&](size_t token, size_t) {
      const float* row = CpuWeight::of(table).rows(rows[token], 1, {out.at(token), out.width});
      std::memmove(out.at(token), row, kF32.bytes_for(out.width));
    });
  }

  void multiply(const DeviceWeight& weight, View in, View out) override {
    multiply_from(0, weight, in, out);
  }

  void add(View addend, View sum) override {
    for_each_vector(sum, [&](size_t token, size_t head) {
      add_scaled(addend.at(token, head), 1, sum.width, sum.at(token, head));
    });
  }

  void add_bias(const DeviceWeight& bias, View sum) override {
    for_each_vector(sum, [&](size_t token, size_t head) {
      add_scaled(CpuWeight::of(bias).values().data(), 1, sum.width, sum.at(token, head));
    });
  }

  void normalize(View in, const DeviceWeight& gain, float epsilon, bool centres,
                 View out) override {
    const std::span<const float> gains = CpuWeight::of(gain).values();
    const auto width = static_cast<double>(in.width);
    for_each_vector(in, [&](size_t token, size_t head) {
      const std::span<const float> x(in.at(token, head), in.width);
      const double mean = centres ? std::accumulate(x.begin(), x.end(), 0.0) / width : 0;
      double squares = 0;
      for (const float value : x) squares += (value - mean) * (value - mean);
      const double scale = 1 / std::sqrt(squares / width + epsilon);
      float* y = out.at(token, head);
      for (size_t i = 0; i < x.size(); ++i) {
        y[i] = static_cast<float>((x[i] - mean) * scale) * gains[i];
      }
    });
  }

  void gelu(View values) override {
    constexpr float kRootOfTwoOverPi =
        std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    for_each_vector(values, [&](size_t token, size_t head) {
      for (float& x : std::span(values.at(token, head), values.width)) {
        x /= 1 + std::exp(-2 * kRootOfTwoOverPi * (x + 0.044715F * x * x * x));
      }
    });
  }

  void swiglu(View gate, View up) override {
    for_each_vector(gate, [&](size_t token, size_t head) {
      float* x = gate.at(token, head);
      const float* y = up.at(token, head);
      for (size_t i = 0; i < gate.width; ++i) x[i] = x[i] / (1 + std::exp(-x[i])) * y[i];
    });
  }

  void rotate(const Rotation& rotation, size_t first_position, View values) override {
    const std::span<const float> frequencies = CpuWeight::of(*rotation.frequencies).values();
    pool_.run(values.tokens, [&](size_t token) {
      for (size_t pair = 0; pair < frequencies.size(); ++pair) {
        const float angle = static_cast<float>(first_position + token) * frequencies[pair];
        const float cosine = std::cos(angle) * rotation.magnitude;
        const float sine = std::sin(angle) * rotation.magnitude;
        for (size_t head = 0; head < values.heads; ++head) {
          float* x = values.at(token, head) + 2 * pair;
          const float even = x[0];
          x[0] = even * cosine - x[1] * sine;
          x[1] = even * sine + x[1] * cosine;
        }
      }
    });
  }

  void attend(View queries, View keys, View values, float scale, View out) override {
    for_each_vector(queries, [&](size_t token, size_t head) {
      const size_t visible = keys.tokens - queries.tokens + token + 1;
      const size_t key_head = head / (queries.heads / keys.heads);
      const Scratch space(keys.tokens);
      const std::span<float> scores = space.floats().first(visible);
      dot_all({queries.at(token, head), 1, 0}, {keys.at(0, key_head), visible, keys.token_stride},
              keys.width, scores.data(), 0);
      softmax(scores, scale);
      float* mixed = out.at(token, head);
      std::fill_n(mixed, out.width, 0);
      for (size_t i = 0; i < visible; ++i) {
        add_scaled(values.at(i, key_head), scores[i], out.width, mixed);
      }
    });
  }

  // Each expert is decoded once, for all the tokens that chose it.
  void add_experts(const RoutedExperts& experts, View in, View sum) override {
    const std::span<const float> bias = CpuWeight::of(*experts.bias).values();
    const Activations scores = allocate(in.tokens, bias.size());
    multiply(*experts.router, in, scores);
    std::map<size_t, std::vector<std::pair<size_t, float>>> tokens_of;
    for (size_t token = 0; token < in.tokens; ++token) {
      for (const Route& route : choose_experts(experts, {scores.at(token), bias.size()}, bias)) {
        tokens_of[route.expert].emplace_back(token, route.weight);
      }
    }
    const size_t width = CpuWeight::of(*experts.gate).matrix_rows();
    for (const auto& [expert, tokens] : tokens_of) {
      const Activations states = allocate(tokens.size(), in.width);
      const Activations gate = allocate(tokens.size(), width);
      const Activations up = allocate(tokens.size(), width);
      for (size_t i = 0; i < tokens.size(); ++i) {
        std::copy_n(in.at(tokens[i].first), in.width, states.at(i));
      }
      multiply_from(expert, *experts.gate, states, gate);
      multiply_from(expert, *experts.up, states, up);
      swiglu(gate, up);
      multiply_from(expert, *experts.down, gate, states);
      for (size_t i = 0; i < tokens.size(); ++i) {
        add_scaled(states.at(i), tokens[i].second, sum.width, sum.at(tokens[i].first));
      }
    }
  }

 private:
  template <class Work>
  void for_each_vector(const View& view, Work work) {
    pool_.run(view.tokens * view.heads, [&](size_t i) { work(i / view.heads, i % view.heads); });
  }

  // Head h uses the weight's matrix `first_matrix + h`.
  void multiply_from(size_t first_matrix, const DeviceWeight& device_weight, View in, View out) {
    const CpuWeight& weight = CpuWeight::of(device_weight);
    const size_t tile_rows = round_up(divide_up(kTileWeights, in.width), 4);
    const size_t tiles = divide_up(out.width, tile_rows);
    pool_.run(in.heads * tiles, [&](size_t task) {
      const size_t head = task / tiles;
      const size_t first = task % tiles * tile_rows;
      const size_t count = std::min(tile_rows, out.width - first);
      const Scratch space(count * in.width);
      const float* rows =
          weight.rows((first_matrix + head) * out.width + first, count, space.floats());
      dot_all({in.at(0, head), in.tokens, in.token_stride}, {rows, count, in.width}, in.width,
              out.at(0, head) + first, out.token_stride);
    });
  }

  ComputePool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(size_t threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace kconv
