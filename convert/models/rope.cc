#include "convert/models/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "convert/graph/leaves.h"
#include "quant/error.h"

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

uint64_t original_context(const ModelConfig& config, const ModelConfig& scaling) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return config.size(kKey, scaling.size(kKey, config.size("max_position_embeddings")));
}

// What YaRN multiplies the rotated values by.
double yarn_magnitude(double factor, double strength = 1) {
  return 1 + 0.1 * strength * std::log(std::max(factor, 1.0));
}

void describe_magnitude(const ModelConfig& scaling, double factor, Model& model) {
  const double usual = yarn_magnitude(factor);
  const double own = scaling.real("mscale", 0);
  const double all_dimensions = scaling.real("mscale_all_dim", 0);
  const double magnitude = scaling.positive(
      "attention_factor", own != 0 && all_dimensions != 0
                              ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all_dimensions)
                              : usual);
  // llama.cpp ignores yarn_attn_factor, but multiplies the usual magnitude by this.
  if (magnitude != usual) model.set_real("rope.scaling.attn_factor", magnitude / usual);
}

void describe_softmax_scale(const ModelConfig& scaling, Model& model) {
  if (scaling.has("attention_factor")) scaling.refuse_unsupported("attention_factor");
  const double all_dimensions = scaling.real("mscale_all_dim", 0);
  if (all_dimensions == 0) {
    model.notes.emplace_back(
        "llama.cpp scales attention differently from this model, whose YaRN has no mscale_all_dim; "
        "krun follows the model");
    return;
  }
  if (scaling.real("mscale", 1) != all_dimensions) scaling.refuse_unsupported("mscale_all_dim");
  model.set_real("rope.scaling.yarn_log_multiplier", 0.1 * all_dimensions);
}

void describe_yarn(const ModelConfig& config, const ModelConfig& scaling, bool scales_softmax,
                   Model& model) {
  scaling.allow_only("extrapolation_factor", "1");
  const uint64_t context = original_context(config, scaling);
  const double factor = scaling.positive(
      "factor", config.real("max_position_embeddings") / static_cast<double>(context));
  model.set_real("rope.scaling.factor", factor);
  model.set_count("rope.scaling.original_context_length", context);
  for (const YarnSetting& setting : kYarnSettings) {
    const double value = scaling.positive(setting.config_key, setting.assumed);
    model.set_real(setting.gguf_key, value);
    if (value == setting.assumed) continue;
    model.notes.push_back(fmt::format("llama.cpp ignores this model's YaRN {}; run it with {} {}",
                                      setting.config_key, setting.flag, value));
  }
  if (!scaling.flag("truncate", true)) {
    model.metadata.set_bool(model.key("rope.scaling.yarn_truncate"), false);
    model.notes.emplace_back(
        "llama.cpp rounds the ends of YaRN's ramp, although truncate is false; krun follows the "
        "model");
  }
  scales_softmax ? describe_softmax_scale(scaling, model)
                 : describe_magnitude(scaling, factor, model);
}

// Llama 3 slows long wavelengths by `factor`, keeps short ones, and blends between them.
TensorPtr llama3_divisors(const ModelConfig& config, const ModelConfig& scaling,
                          uint64_t dimensions, double base) {
  const double factor = scaling.positive("factor");
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.refuse("high_freq_factor", "more than low_freq_factor");
  const auto context = static_cast<double>(original_context(config, scaling));
  std::vector<float> divisors;
  for (uint64_t i = 0; i < dimensions; i += 2) {
    const double exponent = static_cast<double>(i) / static_cast<double>(dimensions);
    const double wavelength = 2 * std::numbers::pi * std::pow(base, exponent);
    const double kept = std::clamp((context / wavelength - low) / (high - low), 0.0, 1.0);
    divisors.push_back(static_cast<float>(1 / ((1 - kept) / factor + kept)));
  }
  return literal_floats(divisors);
}

std::string_view kind_key_of(const ModelConfig& scaling) {
  return scaling.has("rope_type") ? "rope_type" : "type";
}
std::string_view kind_of(const ModelConfig& scaling) {
  return scaling.text(kind_key_of(scaling), "default");
}

// Model cards tell people to add rope_scaling, to configs that may have rope_parameters by now.
// Engines do not agree on which of the two then counts.
ModelConfig scaling_of(const ModelConfig& config) {
  for (const char* place : {"rope_parameters", "rope_scaling"}) {
    if (config.has(place) && !config[place].is_object()) config.refuse(place, "an object");
  }
  ModelConfig older = config.section("rope_scaling");
  if (!config.has("rope_parameters")) return older;
  ModelConfig newer = config.section("rope_parameters");
  for (const std::string& key : older.json().keys()) {
    if (kind_of(older) == kind_of(newer) && older[key].number() == newer[key].number()) continue;
    fail_input(
        "{}: \"rope_scaling\" and \"rope_parameters\" disagree; move the settings that you want "
        "into \"rope_parameters\", and delete the other",
        config.origin());
  }
  return newer;
}

}  // namespace

void describe_rope(const ModelConfig& config, uint64_t dimensions, bool scales_softmax,
                   Model& model) {
  const ModelConfig scaling = scaling_of(config);
  config.allow_only("partial_rotary_factor", "1");
  scaling.allow_only("partial_rotary_factor", "1");
  const double base = scaling.positive("rope_theta", config.positive("rope_theta"));
  model.set_count("rope.dimension_count", dimensions);
  model.set_real("rope.freq_base", base);

  const std::string_view kind = kind_of(scaling);
  if (kind == "linear" || kind == "yarn") {
    model.metadata.set_string(model.key("rope.scaling.type"), kind);
  }
  if (kind == "linear") {
    model.set_real("rope.scaling.factor", scaling.positive("factor"));
  } else if (kind == "yarn") {
    describe_yarn(config, scaling, scales_softmax, model);
  } else if (kind == "llama3" && model.metadata.string("general.architecture") == "llama") {
    model.tensors.push_back(
        {"rope_freqs.weight", llama3_divisors(config, scaling, dimensions, base)});
  } else if (kind != "default") {
    scaling.refuse_unsupported(kind_key_of(scaling));
  }
}

}  // namespace kconv
