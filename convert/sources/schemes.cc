#include "convert/sources/schemes.h"

#include <algorithm>
#include <array>

#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kPatternMark = "re:";

// From transformers' conversion_mapping.py: a part of a stored name, and what it is loaded as.
constexpr auto kLoadedNames = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{".block_sparse_moe.", ".mlp."},
     {"language_model.model.", "model.language_model."},
     {"language_model.lm_head", "lm_head"},
     {"model.", "model.language_model."},
     {"multi_modal_projector.", "model.multi_modal_projector."},
     {"vision_tower.", "model.vision_tower."},
     {"visual.", "model.visual."}});

void check_format(const ModelConfig& holder) {
  expect_setting(holder, "format",
                 "pack-quantized int-quantized float-quantized naive-quantized mxfp8-quantized "
                 "mxfp4-pack-quantized nvfp4-pack-quantized mixed-precision dense");
}

// Transforms of weights were folded in before saving. The others act on activations at run time.
void check_transforms(const ModelConfig& settings) {
  const Json& transforms = settings["transform_config"];
  bool is_folded = !find_unknown_key(transforms, "config_groups");
  for (const Json& group : transforms["config_groups"].items()) {
    is_folded = is_folded && group["apply"].is_array();
    for (const Json& use : group["apply"].items()) {
      is_folded = is_folded && is_among(use["location"].text(), "weight_input weight_output");
    }
  }
  if (!is_folded) refuse_setting(settings, "transform_config");
}

Scheme read_scheme(const ModelConfig& weights) {
  expect_known_keys(weights,
                    "actorder block_structure group_size num_bits strategy symmetric type");
  const std::string type = lower_case(weights.text("type", "int"));
  if (type != "int" && type != "float") refuse_setting(weights, "type");
  const uint64_t bits = weights.size("num_bits", 8);
  if (bits > 8 || (type == "float" && bits != 4 && bits != 8)) refuse_setting(weights, "num_bits");
  const std::string order = lower_case(weights["actorder"].text());
  Scheme scheme{static_cast<unsigned>(bits), type == "float",
                is_on_unless_false(weights, "symmetric"),
                order == "group" || order == "dynamic" || order == "true"};
  const std::string strategy =
      lower_case(weights.text("strategy", weights.has("group_size") ? "group" : "tensor"));
  if (strategy == "group" || strategy == "tensor_group" || strategy == "channel") {
    scheme.block_rows = 1;
    if (strategy != "channel") scheme.block_columns = group_size_in(weights, "group_size");
  } else if (strategy == "block") {
    std::tie(scheme.block_rows, scheme.block_columns) = block_size_in(weights, "block_structure");
  } else if (strategy != "tensor") {
    refuse_setting(weights, "strategy");
  }
  return scheme;
}

// What the library means by a group that is only a list of targets, under this name.
Scheme preset(const ModelConfig& groups, const std::string& key) {
  const std::string name = lower_case(key);
  if (name == "w8a8" || name == "int8") return {.block_rows = 1};
  if (name == "fp8") return {.is_float = true};
  if (name == "fp8_dynamic") return {.is_float = true, .block_rows = 1};
  if (name == "fp8_block") return {.is_float = true, .block_rows = 128, .block_columns = 128};
  if (name.starts_with("nvfp4")) return {4, true, true, false, 1, 16};
  if (name.starts_with("mxfp4")) return {4, true, true, false, 1, 32};
  if (name.starts_with("mxfp8")) return {8, true, true, false, 1, 32};
  if (name.size() < 4 || name[0] != 'w' || name[1] < '2' || name[1] > '8' || name[2] != 'a') {
    refuse_setting(groups, key);
  }
  return {static_cast<unsigned>(name[1] - '0'), false, !name.ends_with("_asym"), false, 1, 128};
}

}  // namespace

Schemes::Schemes(const ModelConfig& settings) : origin_(settings.origin()) {
  check_transforms(settings);
  if (lower_case(settings.section("sparsity_config").text("format", "dense")) != "dense") {
    refuse_setting(settings, "sparsity_config");
  }
  check_format(settings);
  const ModelConfig groups = settings.section("config_groups");
  for (const std::string& key : groups.json().keys()) {
    const ModelConfig group = groups.section(key);
    const bool is_preset = group.json().is_array();
    expect_known_keys(group, "format weights");
    if (is_preset ? lower_case(key) == "unquantized" : !group.has("weights")) continue;
    check_format(group);
    const Scheme scheme = is_preset ? preset(groups, key) : read_scheme(group.section("weights"));
    if (std::ranges::count(all_, scheme) == 0) all_.push_back(scheme);
    for (const Json& target : (is_preset ? group.json() : group["targets"]).items()) {
      std::erase_if(targets_, [&](const Target& earlier) { return earlier.text == target.text(); });
      targets_.push_back({target.text(), {}, scheme});
    }
  }
  std::ranges::sort(targets_, {}, [](const Target& target) {
    return std::pair(target.text.starts_with(kPatternMark), target.text);
  });
  for (Target& target : targets_) {
    if (all_.size() == 1 || !target.text.starts_with(kPatternMark)) continue;
    target.pattern = {target.text.substr(kPatternMark.size()), Regex::Mode::kAtStart};
    if (target.pattern.fault().empty()) continue;
    fail_input(
        "{}: the target \"{}\" is not a regular expression: {}; restore the model's own config",
        origin_, target.text, target.pattern.fault());
  }
}

std::optional<Scheme> Schemes::naming(const std::string& module) const {
  for (const Target& target : targets_) {
    const std::optional<bool> matches = target.text.starts_with(kPatternMark)
                                            ? target.pattern.matches(module)
                                            : target.text == module;
    if (!matches) {
      fail_input("{}: the target \"{}\" takes too long to match; simplify it", origin_,
                 target.text);
    }
    if (*matches) return target.scheme;
  }
  return std::nullopt;
}

std::vector<Scheme> Schemes::candidates(const std::string& module) const {
  if (all_.size() == 1) return all_;
  if (const std::optional<Scheme> named = naming(module)) return {*named};
  const bool is_embedding = contains(module, "embed") || module.ends_with("wte");
  std::vector<Scheme> by_class;
  for (const Target& target : targets_) {
    if (target.text[0] >= 'A' && target.text[0] <= 'Z' &&
        target.text.ends_with("Embedding") == is_embedding) {
      by_class.push_back(target.scheme);
    }
  }
  // Some targets are written for the names that an engine gives the modules.
  return by_class.empty() ? all_ : by_class;
}

std::optional<Scheme> Schemes::of_loaded_name(const std::string& module) const {
  if (all_.size() == 1) return std::nullopt;
  for (const auto& [stored, loaded] : kLoadedNames) {
    const size_t at = module.find(stored);
    if (at == std::string::npos || (at != 0 && !stored.starts_with('.'))) continue;
    if (auto named = naming(std::string(module).replace(at, stored.size(), loaded))) return named;
  }
  return std::nullopt;
}

}  // namespace kconv
