#include "runtime/cpu/recurrence.h"

#include <algorithm>

#include "runtime/cpu/float_products.h"
#include "runtime/cpu/kernels.h"

namespace kconv {
namespace {

float inverse_length(const float* x, size_t width) {
  return 1 / std::sqrt(dot(x, x, width) + 1e-6F);
}

}  // namespace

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
