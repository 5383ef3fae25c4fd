#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "convert/executor/lanes.h"
#include "convert/graph/scratch.h"
#include "runtime/cpu/attention.h"
#include "runtime/cpu/cpu_weight.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/routing.h"
#include "runtime/store/expert_cache.h"

namespace kconv {
namespace {

// Rows are decoded in tiles that stay in a core's cache while every token uses them.
constexpr size_t kTileWeights = 16 * kKiB;

// Each expert's tokens, and each token's weights in the order of the experts' numbers.
struct CpuRouting final : Routing {
  struct Choice {
    size_t token;
    size_t place;  // among all the tokens' weights
  };

  std::map<uint32_t, std::vector<Choice>> choices;
  std::vector<float> weights;
  std::unique_ptr<ExpertCache::Request> request;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(size_t threads) : pool_(threads) {}

  WeightPtr load(TensorPtr tensor) override {
    return std::make_unique<CpuWeight>(std::move(tensor), mapped_);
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

  void clear(View values) override {
    for_each_vector(values, [&](size_t token, size_t head) {
      std::fill_n(values.at(token, head), values.width, 0);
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

  void apply_gating(const Gating& gating, View gate, View up) override {
    const auto capped = [](float x, float cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; };
    for_each_vector(gate, [&](size_t token, size_t head) {
      float* x = gate.at(token, head);
      const float* y = up.at(token, head);
      for (size_t i = 0; i < gate.width; ++i) {
        x[i] = capped(x[i], gating.gate_cap) * sigmoid(x[i]) * capped(y[i], gating.up_cap);
      }
    });
  }

  void scale_by_sigmoid(View gate, View values) override {
    for_each_vector(values, [&](size_t token, size_t head) {
      for (size_t i = 0; i < values.width; ++i) {
        values.at(token, head)[i] *= sigmoid(gate.at(token, head)[i]);
      }
    });
  }

  void mix_streams(View streams, const DeviceWeight& scorer, float epsilon, View out) override {
    for_each_vector(out, [&](size_t token, size_t) {
      std::vector<float> shares(streams.heads);
      for (size_t i = 0; i < shares.size(); ++i) {
        const float* stream = streams.at(token, i);
        const float mean_square = dot(stream, stream, out.width) / static_cast<float>(out.width);
        shares[i] = dot(CpuWeight::of(scorer).values().data(), stream, out.width) /
                    std::sqrt(mean_square + epsilon);
      }
      softmax(shares, 1);
      std::fill_n(out.at(token), out.width, 0);
      for (size_t i = 0; i < shares.size(); ++i) {
        add_scaled(streams.at(token, i), shares[i], out.width, out.at(token));
      }
    });
  }

  void convolve(const DeviceWeight& taps, View history, View values) override {
    constexpr size_t kChannels = 256;
    pool_.run(divide_up(values.width, kChannels), [&](size_t task) {
      const size_t first = task * kChannels;
      const size_t count = std::min(kChannels, values.width - first);
      const Scratch space(count * (history.tokens + 1));
      convolve_channels(CpuWeight::of(taps).rows(first, count, space.floats()),
                        history.part(first, count), values.part(first, count));
    });
  }

  void apply_delta_rule(const DeltaInputs& in, View state, View out) override {
    const std::span<const float> rates = CpuWeight::of(in.rates).values();
    pool_.run(rates.size(), [&](size_t head) {
      apply_delta_rule_to_head(in, head, rates[head], state.at(head), out);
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

  void attend(View queries, View keys, View values, float scale, const KeyChoice* choice,
              View out) override {
    const auto visible = [&](size_t token) { return keys.tokens - queries.tokens + token + 1; };
    std::vector<std::vector<size_t>> chosen(queries.tokens);
    if (choice != nullptr) {
      pool_.run(queries.tokens, [&](size_t token) {
        if (visible(token) > choice->count) chosen[token] = choose_keys(*choice, token);
      });
    }
    for_each_vector(queries, [&](size_t token, size_t head) {
      const size_t key_head = head / (queries.heads / keys.heads);
      attend_one(queries.at(token, head), keys.head(key_head).rows(0, visible(token)),
                 values.head(key_head), chosen[token], scale, out.at(token, head));
    });
  }

  std::unique_ptr<Routing> route(const RoutedExperts& experts, View in) override {
    const std::span<const float> bias = CpuWeight::of(*experts.bias).values();
    const Activations scores = allocate(in.tokens, bias.size());
    multiply(*experts.router, in, scores);
    auto routing = std::make_unique<CpuRouting>();
    for (size_t token = 0; token < in.tokens; ++token) {
      std::vector<Route> routes = choose_experts(experts, {scores.at(token), bias.size()}, bias);
      std::ranges::sort(routes, {}, &Route::expert);
      for (const Route& route : routes) {
        routing->choices[route.expert].push_back({token, routing->weights.size()});
        routing->weights.push_back(route.weight);
      }
    }
    if (experts.cache != nullptr) {
      std::vector<uint32_t> wanted;
      wanted.reserve(routing->choices.size());
      for (const auto& [expert, choices] : routing->choices) wanted.push_back(expert);
      routing->request = experts.cache->request(experts.layer, wanted);
    }
    return routing;
  }

  // Each expert is decoded once, for all the tokens that chose it. A store's come in any order, so
  // the outputs wait, and are summed in one that does not depend on the cache.
  void add_experts(const RoutedExperts& experts, Routing& opaque, View in, View sum) override {
    auto& routing = static_cast<CpuRouting&>(opaque);
    const Activations outputs = allocate(routing.weights.size(), in.width);
    const auto apply = [&](uint32_t expert, size_t matrix, const DeviceWeight& gate,
                           const DeviceWeight& down, const DeviceWeight& up) {
      const std::vector<CpuRouting::Choice>& choices = routing.choices.at(expert);
      const Activations states = allocate(choices.size(), in.width);
      const Activations gated = allocate(choices.size(), experts.width);
      const Activations lifted = allocate(choices.size(), experts.width);
      for (size_t i = 0; i < choices.size(); ++i) {
        std::copy_n(in.at(choices[i].token), in.width, states.at(i));
      }
      multiply_from(matrix, gate, states, gated);
      multiply_from(matrix, up, states, lifted);
      apply_gating(experts.gating, gated, lifted);
      multiply_from(matrix, down, gated, states);
      for (size_t i = 0; i < choices.size(); ++i) {
        std::copy_n(states.at(i), in.width, outputs.at(choices[i].place));
      }
    };
    if (routing.request) {
      while (const LoadedExpert* next = routing.request->next()) {
        apply(next->id().expert, 0, CpuWeight(next->gate(), *next), CpuWeight(next->down(), *next),
              CpuWeight(next->up(), *next));
      }
    } else {
      for (const auto& [expert, choices] : routing.choices) {
        apply(expert, expert, *experts.gate, *experts.down, *experts.up);
      }
    }
    for_each_vector(sum, [&](size_t token, size_t) {
      for (size_t place = token * experts.used; place < (token + 1) * experts.used; ++place) {
        add_scaled(outputs.at(place), routing.weights[place], sum.width, sum.at(token));
      }
    });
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

  MappedSource mapped_;
  ComputePool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(size_t threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace kconv
