#include "convert/sources/lora_config.h"

#include <algorithm>
#include <cmath>

#include "convert/regex.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kLoraKeys =
    "alpha_pattern auto_mapping bias ensure_weight_tying exclude_modules fan_in_fan_out "
    "init_lora_weights layers_pattern layers_to_transform lora_alpha lora_bias modules_to_save "
    "peft_type r rank_pattern target_modules target_parameters task_type "
    "trainable_token_indices use_dora use_rslora "
    // These say where it came from, or matter only in training or along with a refused key.
    "base_model_name_or_path eva_config inference_mode loftq_config lora_dropout "
    "megatron_core peft_version qalora_group_size revision runtime_config "
    "unsloth_fixed velora_config";

// With the other ways, such as PiSSA, peft changes the base weights each time that it loads them.
constexpr std::string_view kInitializationsOfAdapterAlone =
    "true false gaussian eva orthogonal mica nora";

constexpr uint64_t kUsualRankAndAlpha = 8;

// "b.c" ends "a.b.c", but not "ab.c".
bool has_ending_parts(const std::string& module, const std::string& ending) {
  return ('.' + module).ends_with('.' + ending);
}

// The same for a regular expression whose only special character is the dot.
bool ends_like(const std::string& module, const std::string& pattern) {
  if (pattern.size() > module.size()) return false;
  const size_t start = module.size() - pattern.size();
  return (start == 0 || module[start - 1] == '.') &&
         std::ranges::equal(
             pattern, std::string_view(module).substr(start),
             [](char wanted, char found) { return wanted == '.' || wanted == found; });
}

}  // namespace

LoraConfig::LoraConfig(Json json, std::string origin)
    : json_(std::move(json)), config_(json_, std::move(origin)) {
  if (lower_case(config_.text("peft_type", "lora")) != "lora") refuse("peft_type");
  if (const std::optional<std::string> key = find_unknown_key(json_, kLoraKeys)) refuse(*key);
  if (config_.has("init_lora_weights") &&
      !is_among(lower_case(json_["init_lora_weights"].text()), kInitializationsOfAdapterAlone)) {
    refuse("init_lora_weights");
  }
}

void LoraConfig::refuse(std::string_view key) const {
  fail_input(
      "{}: an adapter with \"{}\" {} is not supported; merge it with peft's merge_and_unload(), "
      "and convert the result",
      origin(), key, describe_setting(json_[key]));
}

bool LoraConfig::matches(std::string_view key, const std::string& pattern,
                         const std::string& module) const {
  const Regex regex(pattern, Regex::Mode::kAtStart);
  const std::optional<bool> found = regex.fault().empty() ? regex.matches(module) : std::nullopt;
  if (!found) refuse(key);
  return *found;
}

// The value is one pattern for the whole name, or a list of endings.
bool LoraConfig::lists(std::string_view key, const std::string& module) const {
  const Json& value = json_[key];
  if (value.is_string()) {
    return value.text() == "all-linear" || matches(key, "(" + value.text() + ")$", module);
  }
  return std::ranges::any_of(
      value.items(), [&](const Json& item) { return has_ending_parts(module, item.text()); });
}

bool LoraConfig::targets(const std::string& module) const {
  if (module == "lm_head" && flag("ensure_weight_tying")) return true;
  if (config_.has("target_modules") && !lists("target_modules", module)) return false;
  const Json& layers = json_["layers_to_transform"];
  const std::span<const Json> numbers = layers.count() ? std::span(&layers, 1) : layers.items();
  const bool is_named_whole =
      std::ranges::count(json_["target_modules"].items(), module, &Json::text) != 0;
  const auto is_its_layer = [&](const Json& number) {
    return contains('.' + module, '.' + number.text() + '.');
  };
  return !lists("exclude_modules", module) &&
         (numbers.empty() || is_named_whole || std::ranges::any_of(numbers, is_its_layer));
}

bool LoraConfig::saves(const std::string& module) const { return lists("modules_to_save", module); }

std::vector<uint64_t> LoraConfig::tokens_of(const std::string& module) const {
  const Json* list = &json_["trainable_token_indices"];
  if (list->is_object()) {
    const auto key = std::ranges::find_if(
        list->keys(), [&](const std::string& ending) { return has_ending_parts(module, ending); });
    if (key == list->keys().end()) return {};
    list = &(*list)[*key];
  }
  std::vector<uint64_t> tokens;
  for (const Json& token : list->items()) tokens.push_back(token.count().value_or(UINT64_MAX));
  return tokens;
}

std::string LoraConfig::pattern_for(std::string_view key, const std::string& module) const {
  for (const std::string& pattern : json_[key].keys()) {
    // Compiling a pattern is slow, and some adapters list every module.
    const bool is_plain = pattern.find_first_of("^$*+?()[]{}|\\") == std::string::npos;
    if (is_plain ? ends_like(module, pattern)
                 : matches(key, R"((.*\.)?()" + pattern + ")$", module)) {
      return pattern;
    }
  }
  return "";
}

uint64_t LoraConfig::rank_of(const std::string& module) const {
  return config_.section("rank_pattern")
      .size(pattern_for("rank_pattern", module), config_.size("r", kUsualRankAndAlpha));
}

float LoraConfig::scale_of(const std::string& module) const {
  const double alpha = config_.section("alpha_pattern")
                           .real(pattern_for("alpha_pattern", module),
                                 config_.real("lora_alpha", kUsualRankAndAlpha));
  const auto rank = static_cast<double>(rank_of(module));
  return static_cast<float>(alpha / (flag("use_rslora") ? std::sqrt(rank) : rank));
}

}  // namespace kconv
