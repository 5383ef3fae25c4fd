#include "runtime/models/rotary.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "convert/graph/leaves.h"
#include "convert/models/yarn.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Files of 2023 have the second key, and 0 means no scaling.
float scaling_factor(const Loader& loader) {
  if (loader.text("rope.scaling.type", "") == "none") return 1;
  const float factor = loader.real("rope.scaling.factor", loader.real("rope.scale_linear", 0));
  loader.expect(factor >= 0, "rope.scaling.factor");
  return factor == 0 ? 1 : factor;
}

Yarn load_yarn(const Loader& loader, float factor) {
  loader.expect(loader.real("rope.scaling.yarn_ext_factor", 1) == 1,
                "rope.scaling.yarn_ext_factor");
  const uint64_t context = loader.count("rope.scaling.original_context_length", 0);
  const auto beta = [&](std::string_view key, float usual) {
    loader.expect(loader.real(key, 0) >= 0, key);
    return loader.real(key, 0) != 0 ? loader.real(key, 0) : usual;
  };
  return {factor, static_cast<double>(context != 0 ? context : loader.size("context_length")),
          beta("rope.scaling.yarn_beta_fast", 32), beta("rope.scaling.yarn_beta_slow", 1),
          loader.flag("rope.scaling.yarn_truncate", true)};
}

}  // namespace

std::vector<float> rotary_frequencies(Loader& loader, size_t dimensions) {
  const float base = loader.real("rope.freq_base", 10000);
  const float factor = scaling_factor(loader);
  const bool is_yarn = loader.text("rope.scaling.type", "") == "yarn";
  std::vector<float> divisors = is_yarn ? load_yarn(loader, factor).divisors(dimensions, base)
                                        : std::vector(dimensions / 2, factor);
  if (loader.has("rope_freqs.weight")) {
    const TensorPtr stored = loader.tensor("rope_freqs.weight", {divisors.size()});
    std::ranges::transform(divisors, fetch_values(*stored, stored->whole()), divisors.begin(),
                           std::multiplies());
  }
  std::vector<float> frequencies(divisors.size());
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(dimensions);
    frequencies[pair] = 1 / std::pow(base, exponent) / divisors[pair];
  }
  return frequencies;
}

Rotary::Rotary(Loader& loader, size_t default_dimensions, bool scales_softmax)
    : dimensions(loader.size("rope.dimension_count", default_dimensions)) {
  loader.expect(dimensions % 2 == 0 && dimensions <= default_dimensions, "rope.dimension_count");
  const std::string_view kind = loader.text("rope.scaling.type", "linear");
  loader.expect(kind == "none" || kind == "linear" || kind == "yarn", "rope.scaling.type");
  const bool is_yarn = kind == "yarn";
  const float factor = scaling_factor(loader);

  const float growth = std::log(std::max(factor, 1.0F));
  const float usual = 1 + 0.1F * growth;
  const float multiplier = scales_softmax ? loader.real("rope.scaling.yarn_log_multiplier", 0) : 0;
  rotation.magnitude = loader.real("rope.scaling.attn_factor", 1);
  if (scales_softmax) {
    float whole = rotation.magnitude;
    if (multiplier != 0) whole *= (1 + multiplier * growth) * (is_yarn ? 1 : usual);
    score_scale = whole * whole;
  }
  if (is_yarn && multiplier == 0) {
    // llama.cpp's converter writes this key from attention_factor, which is the whole magnitude,
    // and from attn_factor, which is at most 1 and which transformers and llama.cpp ignore.
    const float stated = loader.real("rope.scaling.yarn_attn_factor", usual);
    if (stated == 1 && usual != 1) {
      fail_input(
          "{}: a \"yarn_attn_factor\" of 1 may mean YaRN's usual magnitude or none; convert the "
          "checkpoint with kconv, or for the usual one take the key out with --remove-kv",
          loader.origin());
    }
    rotation.magnitude *= stated > 1 ? stated : usual;
  } else if (is_yarn) {
    rotation.magnitude *= std::max(loader.real("rope.scaling.yarn_attn_factor", 1), 1.0F);
  }
  rotation.frequencies =
      loader.backend().load("", literal_floats(rotary_frequencies(loader, dimensions)));
}

}  // namespace kconv
