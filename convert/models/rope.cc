#include "convert/models/rope.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "convert/graph/leaves.h"

namespace kconv {
namespace {

// llama.cpp stores these, but for our architectures takes them only from its command line.
struct YarnSetting {
  std::string_view config_key;
  std::string_view gguf_key;
  std::string_view flag;
  double assumed;
};

constexpr std::array kYarnSettings{
    YarnSetting{"beta_fast", "rope.scaling.yarn_beta_fast", "--yarn-beta-fast", 32},
    YarnSetting{"beta_slow", "rope.scaling.yarn_beta_slow", "--yarn-beta-slow", 1},
};

void describe_yarn(const ModelConfig& config, const ModelConfig& scaling, bool scales_softmax,
                   Model& model) {
  scaling.allow_only("truncate", "true");
  if (scaling.has("attention_factor")) scaling.refuse_unsupported("attention_factor");
  if (scaling.real("extrapolation_factor", 1) != 1) {
    scaling.refuse_unsupported("extrapolation_factor");
  }
  model.set_count(
      "rope.scaling.original_context_length",
      scaling.size("original_max_position_embeddings", config.size("max_position_embeddings")));
  for (const YarnSetting& setting : kYarnSettings) {
    const double value = scaling.positive(setting.config_key, setting.assumed);
    model.set_real(setting.gguf_key, value);
    if (value == setting.assumed) continue;
    model.notes.push_back(fmt::format("llama.cpp ignores this model's YaRN {}; run it with {} {}",
                                      setting.config_key, setting.flag, value));
  }
  const double all_dimensions = scaling.real("mscale_all_dim", 0);
  if (all_dimensions == 0 && scales_softmax) {
    model.notes.emplace_back(
        "llama.cpp scales attention differently from this model, whose YaRN has no mscale_all_dim; "
        "krun follows the model");
  }
  if (all_dimensions == 0) return;
  if (!scales_softmax || scaling.real("mscale", 1) != all_dimensions) {
    scaling.refuse_unsupported("mscale_all_dim");
  }
  model.set_real("rope.scaling.yarn_log_multiplier", 0.1 * all_dimensions);
}

// Llama 3 slows long wavelengths by `factor`, keeps short ones, and blends between them.
TensorPtr llama3_divisors(const ModelConfig& scaling, uint64_t dimensions, double base) {
  const double factor = scaling.positive("factor");
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.refuse("high_freq_factor", "more than low_freq_factor");
  const auto context = static_cast<double>(scaling.size("original_max_position_embeddings"));
  std::vector<float> divisors;
  for (uint64_t i = 0; i < dimensions; i += 2) {
    const double exponent = static_cast<double>(i) / static_cast<double>(dimensions);
    const double wavelength = 2 * std::numbers::pi * std::pow(base, exponent);
    const double kept = std::clamp((context / wavelength - low) / (high - low), 0.0, 1.0);
    divisors.push_back(static_cast<float>(1 / ((1 - kept) / factor + kept)));
  }
  return literal_floats(divisors);
}

}  // namespace

void describe_rope(const ModelConfig& config, uint64_t dimensions, bool scales_softmax,
                   Model& model) {
  const std::string_view place = config.has("rope_parameters") ? "rope_parameters" : "rope_scaling";
  if (config.has(place) && !config[place].is_object()) config.refuse(place, "an object");
  const ModelConfig scaling = config.section(place);
  for (const ModelConfig* holder : {&config, &scaling}) {
    if (holder->real("partial_rotary_factor", 1) != 1) {
      holder->refuse_unsupported("partial_rotary_factor");
    }
  }
  const double base = scaling.positive("rope_theta", config.positive("rope_theta", 10000));
  model.set_count("rope.dimension_count", dimensions);
  model.set_real("rope.freq_base", base);

  const std::string_view kind_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string_view kind = scaling.text(kind_key, "default");
  if (kind == "linear" || kind == "yarn") {
    model.metadata.set_string(model.key("rope.scaling.type"), kind);
    model.set_real("rope.scaling.factor", scaling.positive("factor"));
    if (kind == "yarn") describe_yarn(config, scaling, scales_softmax, model);
  } else if (kind == "llama3" && !scales_softmax) {
    model.tensors.push_back({"rope_freqs.weight", llama3_divisors(scaling, dimensions, base)});
  } else if (kind != "default") {
    scaling.refuse_unsupported(kind_key);
  }
}

}  // namespace kconv
