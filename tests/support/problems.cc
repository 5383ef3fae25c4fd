#include "tests/support/problems.h"

#include <numeric>

#include "convert/graph/leaves.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

WeightPtr weight_of(Backend& backend, const Codec& codec, const Shape& shape,
                    std::span<const float> values) {
  return backend.load("blk.0.weight",
                      literal_tensor(codec, shape, float_tensor(codec, shape, values).bytes));
}

WeightPtr random_weight(Backend& backend, const Codec& codec, const Shape& shape, uint32_t seed,
                        float deviation = 1) {
  return weight_of(backend, codec, shape, gaussian(element_count(shape), seed, deviation));
}

void append(Backend& backend, View values, std::vector<float>& all) {
  std::ranges::copy(downloaded(backend, values), std::back_inserter(all));
}

std::vector<float> elementwise(Backend& backend) {
  const Activations x = random_values(backend, 3, 301, 1, 3);
  const Activations y = random_values(backend, 3, 301, 2, 3);
  std::vector<float> all;
  backend.add(y, x);
  backend.add_bias(*random_weight(backend, kBF16, {43}, 3), x.split(7));
  append(backend, x, all);
  backend.gelu(x.part(0, 100));
  backend.apply_gating({}, x.part(100, 50), y.part(0, 50));
  backend.apply_gating({4, 2}, x.part(150, 50), y.part(50, 50));
  backend.scale_by_sigmoid(y.part(100, 60), x.part(200, 60));
  backend.copy(y.split(7).part(3, 2), x.part(260, 14).split(7));
  backend.clear(x.part(280, 9));
  append(backend, x, all);
  backend.add_squares(random_values(backend, 3, 301, 4).split(7), std::span(all).first(301));
  return all;
}

std::vector<float> norms(Backend& backend) {
  const Activations x = random_values(backend, 3, 2202, 1, 5);
  const Activations y = backend.allocate(3, 2202);
  const WeightPtr gain = random_weight(backend, kF32, {1101}, 2);
  std::vector<float> all;
  backend.normalize(x.split(2), *gain, 1e-5F, true, y.split(2));
  append(backend, y, all);
  backend.mix_streams(x.part(0, 450).split(3), *random_weight(backend, kF32, {150}, 3, 0.1F), 1e-5F,
                      y.part(0, 150));
  append(backend, y, all);
  backend.normalize(x.split(2), *gain, 1e-5F, false, x.split(2));
  append(backend, x, all);
  return all;
}

std::vector<float> rotation(Backend& backend) {
  const Activations x = random_values(backend, 3, 50, 1);
  Rotation turns{weight_of(backend, kF32, {3}, std::array{1.0F, 0.03F, 1e-4F}), 1.2F};
  backend.rotate(turns, 0, x.split(5).part(0, 6));
  backend.rotate(turns, 200'000, x.split(5).part(4, 6));
  turns.pairs_halves = true;
  backend.rotate(turns, 7, x.split(5).part(1, 6));
  return downloaded(backend, x);
}

// Rows of several stages, heads, and few and many tokens.
std::vector<float> products(Backend& backend) {
  std::vector<float> all;
  for (const auto& [codec, shape] :
       {std::pair(&kQ4_0, Shape{1, 5, 6176}), {&kQ8_0, {7, 9, 32}}, {&kF16, {2, 37, 45}}}) {
    const WeightPtr weight = random_weight(backend, *codec, shape, 1, 0.02F);
    for (const size_t tokens : {2, 11}) {
      const Activations in = random_values(backend, tokens, shape[0] * shape[2], 2);
      const Activations out = random_values(backend, tokens, shape[0] * (shape[1] + 1), 3);
      backend.multiply(*weight, in.split(shape[0]), out.split(shape[0]).part(0, shape[1]));
      append(backend, out, all);
    }
  }
  return all;
}

struct Heads {
  size_t queries, keys, key_width, value_width;
  bool has_values;
};

// A prompt, and then single tokens.
std::vector<float> attend(Backend& backend, const Heads& n, size_t earlier, size_t chosen = 0,
                          size_t window = 0) {
  const size_t tokens = earlier + 4;
  const CachePtr keys = backend.make_cache(CacheKind::kKeys, tokens + 1, n.keys, n.key_width);
  const CachePtr values = backend.make_cache(CacheKind::kValues, tokens + 1, n.keys, n.value_width);
  backend.remember(random_values(backend, tokens, n.keys * n.key_width, 1).split(n.keys), 0, *keys);
  backend.remember(random_values(backend, tokens, n.keys * n.value_width, 2).split(n.keys), 0,
                   *values);
  // Some scores are tied at 0.
  const Activations index_keys = random_values(backend, tokens, 9, 3);
  std::vector<float> all;
  for (const auto& [position, count] :
       {std::pair<size_t, size_t>{0, 2}, {earlier, 3}, {earlier + 3, 1}}) {
    const Activations queries = random_values(backend, count, n.queries * n.key_width, 4);
    const Activations index_queries = random_values(backend, count, 18, 5);
    const Activations weights = random_values(backend, count, 2, 6);
    const KeyChoice choice{index_queries.split(2), weights, index_keys.rows(0, position + count),
                           chosen};
    const Activations out = backend.allocate(count, n.queries * n.value_width);
    backend.attend(
        {queries.split(n.queries), position, *keys, n.has_values ? values.get() : nullptr, 0.2F,
         chosen != 0 ? &choice : nullptr, window},
        out.split(n.queries));
    append(backend, out, all);
  }
  return all;
}

std::vector<float> delta_rule(Backend& backend) {
  constexpr size_t kHeads = 2;
  constexpr size_t kWidth = 41;
  const WeightPtr taps = random_weight(backend, kBF16, {kHeads * kWidth, 1, 4}, 1);
  const WeightPtr rates = random_weight(backend, kF32, {kHeads}, 2);
  const Activations history = random_values(backend, 3, kHeads * kWidth, 3);
  const Activations state = backend.allocate(kHeads, kWidth * kWidth);
  backend.clear(state);
  std::vector<float> all;
  for (const size_t tokens : {5, 1, 2}) {
    const Activations x = random_values(backend, tokens, 4 * kHeads * kWidth, tokens);
    const auto part = [&](size_t i) { return x.split(4).head(i).split(kHeads); };
    const Activations out = backend.allocate(tokens, kHeads * kWidth);
    backend.convolve(*taps, history, x.split(4).head(2));
    backend.apply_delta_rule(
        {part(0), part(1), part(2), part(3), *rates, -5, random_values(backend, tokens, kHeads, 4)},
        state, out.split(kHeads));
    append(backend, out, all);
  }
  return all;
}

// A type for each projection. In the long batch, some experts have a few tokens and some many.
std::vector<float> route(Backend& backend, RoutedExperts experts) {
  experts.router = random_weight(backend, kF32, {experts.count, 32}, 1, 0.2F);
  if (!experts.is_softmax) experts.bias = random_weight(backend, kF32, {experts.count}, 2, 0.2F);
  experts.gate = random_weight(backend, kQ4_0, {experts.count, 7, 32}, 3, 0.2F);
  experts.up = random_weight(backend, kMXFP4, {experts.count, 7, 32}, 4, 0.2F);
  experts.down = random_weight(backend, kBF16, {experts.count, 32, 7}, 5, 0.2F);
  experts.width = 7;
  std::vector<float> all;
  for (const size_t tokens : {1, 30, 2}) {
    const Activations in = random_values(backend, tokens, 32, tokens);
    const Activations sum = random_values(backend, tokens, 32, 6);
    backend.add_experts(experts, *backend.route(experts, in), in, sum);
    append(backend, sum, all);
  }
  return all;
}

}  // namespace

const std::map<std::string, Problem>& backend_problems() {
  static const std::map<std::string, Problem> problems{
      {"elementwise", elementwise},
      {"norms", norms},
      {"rotation", rotation},
      {"products", products},
      {"delta rule", delta_rule},
      {"ragged attention",
       [](Backend& backend) { return attend(backend, {3, 3, 37, 150, true}, 40); }},
      {"grouped attention",
       [](Backend& backend) { return attend(backend, {6, 2, 64, 32, true}, 62); }},
      {"latent attention",
       [](Backend& backend) { return attend(backend, {5, 1, 160, 96, false}, 200); }},
      {"sparse attention",
       [](Backend& backend) { return attend(backend, {5, 1, 64, 32, false}, 150, 70); }},
      // Each window starts in another tile of keys than the next token's.
      {"windowed attention",
       [](Backend& backend) { return attend(backend, {2, 1, 32, 32, true}, 226, 0, 100); }},
      {"attention to one key",
       [](Backend& backend) { return attend(backend, {1, 1, 32, 32, true}, 62, 0, 1); }},
      {"softmax experts",
       [](Backend& backend) {
         return route(backend, {.count = 40,
                                .used = 3,
                                .groups = 5,
                                .used_groups = 2,
                                .normalizes = false,
                                .scale = 4,
                                .is_softmax = true});
       }},
      {"experts",
       [](Backend& backend) {
         return route(backend, {.count = 11, .gating = {4, 2}, .used = 3, .normalizes = false});
       }},
      {"grouped experts", [](Backend& backend) {
         return route(backend,
                      {.count = 70, .used = 4, .groups = 7, .used_groups = 2, .scale = 2.5});
       }}};
  return problems;
}

Activations placed(Backend& backend, size_t width, std::span<const float> values) {
  const size_t tokens = values.size() / width;
  std::vector<Token> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  const Activations wider = backend.allocate(tokens, width + 3);
  const View own = wider.part(1, width);
  backend.look_up(*backend.load("", literal_tensor(kF32, {tokens, width},
                                                   {reinterpret_cast<const char*>(values.data()),
                                                    values.size_bytes()})),
                  rows, own);
  return {own, wider.memory};
}

Activations random_values(Backend& backend, size_t tokens, size_t width, uint32_t seed,
                          float deviation) {
  return placed(backend, width, gaussian(tokens * width, seed, deviation));
}

std::vector<float> downloaded(Backend& backend, View values) {
  std::vector<float> all(values.tokens * values.width);
  backend.download(values, all);
  return all;
}

}  // namespace kconv
