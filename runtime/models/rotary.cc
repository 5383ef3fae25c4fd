#include "runtime/models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "convert/graph/leaves.h"

namespace kconv {
namespace {

// YaRN (arXiv:2309.00071) keeps the pairs that turn often within the original context, slows those
// that turn seldom by `factor`, and blends the ones between.
std::vector<float> yarn_divisors(const Loader& loader, size_t dimensions, double base,
                                 double factor) {
  const auto context = static_cast<double>(
      loader.size("rope.scaling.original_context_length", loader.size("context_length")));
  const auto size = static_cast<double>(dimensions);
  const auto pair_turning = [&](double turns) {
    return size * std::log(context / (turns * 2 * std::numbers::pi)) / (2 * std::log(base));
  };
  const bool truncates = loader.flag("rope.scaling.yarn_truncate", true);
  const double first = pair_turning(loader.real("rope.scaling.yarn_beta_fast", 32));
  const double last = pair_turning(loader.real("rope.scaling.yarn_beta_slow", 1));
  const double low = std::max(truncates ? std::floor(first) : first, 0.0);
  const double high = std::min(truncates ? std::ceil(last) : last, size - 1);
  std::vector<float> divisors(dimensions / 2);
  for (size_t pair = 0; pair < divisors.size(); ++pair) {
    const double slowed =
        std::clamp((static_cast<double>(pair) - low) / std::max(high - low, 0.001), 0.0, 1.0);
    divisors[pair] = static_cast<float>(1 / (slowed / factor + 1 - slowed));
  }
  return divisors;
}

}  // namespace

Rotary::Rotary(Loader& loader, size_t default_dimensions)
    : dimensions(loader.size("rope.dimension_count", default_dimensions)) {
  loader.expect(dimensions % 2 == 0 && dimensions <= default_dimensions, "rope.dimension_count");
  const float base = loader.real("rope.freq_base", 10000);
  const std::string_view kind = loader.text("rope.scaling.type", "linear");
  const float factor = kind == "none" ? 1 : loader.real("rope.scaling.factor", 1);
  loader.expect(kind == "none" || kind == "linear" || kind == "yarn", "rope.scaling.type");

  std::vector<float> divisors(dimensions / 2, factor);
  if (kind == "yarn") {
    divisors = yarn_divisors(loader, dimensions, base, factor);
    const float growth = std::log(std::max(factor, 1.0F));
    if (const float multiplier = loader.real("rope.scaling.yarn_log_multiplier", 0);
        multiplier != 0) {
      score_scale = (1 + multiplier * growth) * (1 + multiplier * growth);
    } else {
      rotation.magnitude = loader.real("rope.scaling.yarn_attn_factor", 1 + 0.1F * growth);
    }
  }
  rotation.magnitude *= loader.real("rope.scaling.attn_factor", 1);
  if (loader.has("rope_freqs.weight")) {
    const TensorPtr stored = loader.tensor("rope_freqs.weight", {divisors.size()});
    divisors = fetch_values(*stored, stored->whole());
  }

  std::vector<float> frequencies(divisors.size());
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(dimensions);
    frequencies[pair] = 1 / std::pow(base, exponent) / divisors[pair];
  }
  rotation.frequencies = loader.backend().load("", literal_floats(frequencies));
}

}  // namespace kconv
