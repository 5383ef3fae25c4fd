#include "runtime/cpu/attention.h"

#include <algorithm>

#include "convert/graph/scratch.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/routing.h"

namespace kconv {
namespace {

float inverse_length(const float* x, size_t width) {
  return 1 / std::sqrt(dot(x, x, width) + 1e-6F);
}

}  // namespace

void softmax(std::span<float> scores, float scale) {
  const float peak = *std::max_element(scores.begin(), scores.end());
  float total = 0;
  for (float& score : scores) {
    score = std::exp((score - peak) * scale);
    total += score;
  }
  for (float& score : scores) score /= total;
}

std::vector<size_t> choose_keys(const KeyChoice& choice, size_t token) {
  const size_t visible = choice.keys.tokens - choice.queries.tokens + token + 1;
  std::vector<float> scores(visible);
  const Scratch space(visible);
  const std::span<float> products = space.floats();
  for (size_t head = 0; head < choice.queries.heads; ++head) {
    dot_all({choice.queries.at(token, head), 1, 0},
            {choice.keys.data, visible, choice.keys.token_stride}, choice.keys.width,
            products.data(), 0);
    const float weight = choice.weights.at(token)[head];
    for (size_t i = 0; i < visible; ++i) scores[i] += weight * std::max(products[i], 0.0F);
  }
  std::vector<size_t> chosen = largest(scores, choice.count);
  std::ranges::sort(chosen);
  return chosen;
}

void attend_one(const float* query, View keys, View values, std::span<const size_t> chosen,
                float scale, float* out) {
  const Scratch space(chosen.empty() ? keys.tokens : chosen.size());
  const std::span<float> scores = space.floats();
  if (chosen.empty()) {
    dot_all({query, 1, 0}, {keys.data, keys.tokens, keys.token_stride}, keys.width, scores.data(),
            0);
  }
  for (size_t i = 0; i < chosen.size(); ++i) scores[i] = dot(query, keys.at(chosen[i]), keys.width);
  softmax(scores, scale);
  std::fill_n(out, values.width, 0);
  for (size_t i = 0; i < scores.size(); ++i) {
    add_scaled(values.at(chosen.empty() ? i : chosen[i]), scores[i], values.width, out);
  }
}

void convolve_channels(const float* taps, View history, View values) {
  const size_t earlier = history.tokens;
  for (size_t token = 0; token < values.tokens; ++token) {
    for (size_t channel = 0; channel < values.width; ++channel) {
      const float* own = taps + channel * (earlier + 1);
      float& value = values.at(token)[channel];
      float sum = own[earlier] * value;
      for (size_t age = 0; age < earlier; ++age) {
        float& past = history.at(age)[channel];
        sum += own[age] * past;
        past = age + 1 < earlier ? history.at(age + 1)[channel] : value;
      }
      value = sum * sigmoid(sum);
    }
  }
}

void apply_delta_rule_to_head(const DeltaInputs& in, size_t head, float rate, float* state,
                              View out) {
  const size_t width = in.keys.width;
  std::vector<float> surprise(width);
  for (size_t token = 0; token < in.keys.tokens; ++token) {
    const float* query = in.queries.at(token, head);
    const float* key = in.keys.at(token, head);
    const float query_scale = inverse_length(query, width) / std::sqrt(static_cast<float>(width));
    const float key_scale = inverse_length(key, width);

    // What the value has that the decayed state does not yet give for this key.
    std::copy_n(in.values.at(token, head), width, surprise.begin());
    for (size_t i = 0; i < width; ++i) {
      const float kept =
          std::exp(in.lowest_log_decay * sigmoid(-rate * in.decays.at(token, head)[i]));
      scale_by(kept, width, state + i * width);
      add_scaled(state + i * width, -key[i] * key_scale, width, surprise.data());
    }

    const float strength = sigmoid(in.strengths.at(token)[head]);
    std::fill_n(out.at(token, head), width, 0);
    for (size_t i = 0; i < width; ++i) {
      add_scaled(surprise.data(), strength * key[i] * key_scale, width, state + i * width);
      add_scaled(state + i * width, query[i] * query_scale, width, out.at(token, head));
    }
  }
}

}  // namespace kconv
