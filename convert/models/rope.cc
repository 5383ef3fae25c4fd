#include "convert/models/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "convert/graph/leaves.h"
#include "convert/models/yarn.h"
#include "quant/error.h"

namespace kconv {
namespace {

// GGUF has keys for these, but llama.cpp takes them only from its command line.
struct YarnSetting {
  std::string_view config_key;
  std::string_view gguf_key;
  std::string_view flag;
  double Yarn::* value;
};

constexpr std::array kYarnSettings{
    YarnSetting{"beta_fast", "rope.scaling.yarn_beta_fast", "--yarn-beta-fast", &Yarn::beta_fast},
    YarnSetting{"beta_slow", "rope.scaling.yarn_beta_slow", "--yarn-beta-slow", &Yarn::beta_slow},
};

// Only for these does llama.cpp load rope_freqs.weight.
bool takes_divisors(const Model& model) {
  return model.metadata.string("general.architecture") == "llama";
}

constexpr std::string_view kOriginalContextKey = "original_max_position_embeddings";

uint64_t original_context(const ModelConfig& config, const ModelConfig& scaling) {
  return config.size(kOriginalContextKey,
                     scaling.size(kOriginalContextKey, config.size("max_position_embeddings")));
}

double rotation_magnitude(const ModelConfig& scaling, double factor) {
  const double own = scaling.real("mscale", 0);
  const double all_dimensions = scaling.real("mscale_all_dim", 0);
  return scaling.positive("attention_factor",
                          own != 0 && all_dimensions != 0
                              ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all_dimensions)
                              : yarn_magnitude(factor));
}

// DeepSeek multiplies whole queries and keys by a magnitude of their own. llama.cpp takes that to
// be attn_factor * `assumed` * (1 + yarn_log_multiplier * ln(factor)), and given a multiplier it
// rotates by attn_factor alone, so the two keys can state any pair of magnitudes.
void describe_softmax_scale(const ModelConfig& scaling, double factor, double rotation,
                            double assumed, Model& model) {
  const double strength = scaling.real("mscale_all_dim", 0);
  if (rotation != 1) {
    if (factor <= 1) scaling.refuse_unsupported("attention_factor");
    model.set_real("rope.scaling.attn_factor", rotation);
  }
  double multiplier = 0.1 * strength;
  if (rotation * assumed != 1) {
    multiplier = (yarn_magnitude(factor, strength) / (rotation * assumed) - 1) / std::log(factor);
  }
  if (multiplier == 0 && factor <= 1) return;
  // 0 would count as no multiplier.
  model.set_real("rope.scaling.yarn_log_multiplier",
                 multiplier != 0 ? multiplier : std::numeric_limits<float>::min());
}

void describe_ramp(const Yarn& yarn, Model& model) {
  const Yarn usual{yarn.factor, yarn.original_context};
  model.metadata.set_string(model.key("rope.scaling.type"), "yarn");
  model.set_real("rope.scaling.factor", yarn.factor);
  model.set_count("rope.scaling.original_context_length",
                  static_cast<uint64_t>(yarn.original_context));
  for (const YarnSetting& setting : kYarnSettings) {
    const double value = yarn.*setting.value;
    model.set_real(setting.gguf_key, value);
    if (value == usual.*setting.value) continue;
    model.notes.push_back(fmt::format("llama.cpp ignores this model's YaRN {}; run it with {} {}",
                                      setting.config_key, setting.flag, value));
  }
  if (yarn.truncates) return;
  model.metadata.set_bool(model.key("rope.scaling.yarn_truncate"), false);
  model.incompatibilities.emplace_back(
      "\"truncate\" is false, but llama.cpp always rounds the ends of YaRN's ramp");
}

Yarn yarn_of(const ModelConfig& config, const ModelConfig& scaling) {
  scaling.allow_only("extrapolation_factor", "1");
  const auto context = static_cast<double>(original_context(config, scaling));
  Yarn yarn{.factor = scaling.positive("factor", config.real("max_position_embeddings") / context),
            .original_context = context,
            .truncates = scaling.flag("truncate", true)};
  for (const YarnSetting& setting : kYarnSettings) {
    yarn.*setting.value = scaling.positive(setting.config_key, yarn.*setting.value);
  }
  if (yarn.beta_fast < yarn.beta_slow) scaling.refuse("beta_fast", "at least beta_slow");
  return yarn;
}

// Model cards have people add YaRN and leave max_position_embeddings at the original length.
void extend_context(double length, Model& model) {
  const auto extended = static_cast<uint64_t>(std::min<double>(length, INT32_MAX));
  model.set_count("context_length",
                  std::max(model.metadata.count(model.key("context_length")), extended));
}

void describe_yarn(const Yarn& yarn, const ModelConfig& scaling, uint64_t dimensions, double base,
                   bool scales_softmax, Model& model) {
  extend_context(yarn.factor * yarn.original_context, model);
  const double magnitude = rotation_magnitude(scaling, yarn.factor);
  if (takes_divisors(model) && yarn != Yarn{yarn.factor, yarn.original_context}) {
    model.tensors.push_back({"rope_freqs.weight", literal_floats(yarn.divisors(dimensions, base))});
    model.set_real("rope.scaling.attn_factor", magnitude);
    return;
  }
  describe_ramp(yarn, model);
  if (scales_softmax) {
    describe_softmax_scale(scaling, yarn.factor, magnitude, 1, model);
  } else if (const double usual = yarn_magnitude(yarn.factor); magnitude != usual) {
    // llama.cpp ignores yarn_attn_factor, but multiplies the usual magnitude by this.
    model.set_real("rope.scaling.attn_factor", magnitude / usual);
  }
}

// max_position_embeddings may be the length before or after linear scaling. Another key may tell.
void describe_linear(const ModelConfig& config, const ModelConfig& scaling, bool scales_softmax,
                     Model& model) {
  const double factor = scaling.positive("factor");
  const double longest = factor * static_cast<double>(original_context(config, scaling));
  if (config.has(kOriginalContextKey) || scaling.has(kOriginalContextKey)) {
    extend_context(longest, model);
  }
  for (const char* key : {"max_sequence_length", "max_seq_len", "model_max_length"}) {
    extend_context(std::clamp(config[key].number().value_or(0), 0.0, longest), model);
  }
  model.metadata.set_string(model.key("rope.scaling.type"), "linear");
  model.set_real("rope.scaling.factor", factor);
  if (scales_softmax) describe_softmax_scale(scaling, factor, 1, yarn_magnitude(factor), model);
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
    // These would be settings for each type of layer.
    if (std::ranges::any_of(config[place].items(), &Json::is_object)) {
      config.refuse_unsupported(place);
    }
  }
  ModelConfig older = config.section("rope_scaling");
  if (config["rope_parameters"].keys().empty()) return older;
  ModelConfig newer = config.section("rope_parameters");
  if (older.json().keys().empty()) return newer;
  const auto agrees = [&](const std::string& key) {
    const Json& own = older.has(key) ? older[key] : config[key];
    return own.number() == newer[key].number() && own.boolean() == newer[key].boolean();
  };
  if (kind_of(older) != kind_of(newer) || !std::ranges::all_of(older.json().keys(), agrees) ||
      !std::ranges::all_of(newer.json().keys(), agrees)) {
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
  if (kind == "linear") {
    describe_linear(config, scaling, scales_softmax, model);
  } else if (kind == "yarn") {
    describe_yarn(yarn_of(config, scaling), scaling, dimensions, base, scales_softmax, model);
  } else if (kind == "dynamic") {
    // It changes the rotation only beyond max_position_embeddings, where the context ends.
    if (scales_softmax) scaling.allow_only("mscale_all_dim", "0");
  } else if (kind == "llama3" && takes_divisors(model)) {
    model.tensors.push_back(
        {"rope_freqs.weight", llama3_divisors(config, scaling, dimensions, base)});
  } else if (kind != "default") {
    scaling.refuse_unsupported(kind_key_of(scaling));
  }
}

}  // namespace kconv
