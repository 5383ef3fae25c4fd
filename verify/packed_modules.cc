#include "verify/packed_modules.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <set>

#include "convert/models/architecture.h"
#include "convert/regex.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/letter_case.h"
#include "formats/vocabulary/plain_text.h"

namespace kconv {
namespace {

constexpr std::string_view kLayersPart = "layers.";

// An entry of a config that names some modules. Engines differ in how they read it.
class ModulePattern {
 public:
  // `key` is the list or table that has it.
  ModulePattern(std::string_view key, const std::string& text)
      : is_class_(!text.empty() && std::isupper(static_cast<unsigned char>(text.front())) != 0) {
    const bool is_marked =
        text.starts_with("re:") || text.starts_with("-:") || text.starts_with("+:");
    const std::string body = is_marked ? text.substr(text.find(':') + 1) : text;
    if (text.starts_with("re:") || text.starts_with("-:")) {
      strict_ = Regex(body, Regex::Mode::kAtStart);
    } else if (key == "modules_to_not_convert") {
      strict_ = Regex(fmt::format(R"((?:{0})(?:(?<=\.)|(?=\.|$))|.*\Q{0}\E$)", body),
                      Regex::Mode::kAtStart);
    } else {
      strict_ = Regex(fmt::format(R"(\Q{}\E$)", replace_all(body, "*", R"(\E.*\Q)")),
                      Regex::Mode::kAtStart);
    }
    // Engines rename a model's body and fuse projections, and some take a star for any text.
    std::string loose = body;
    if (!is_marked) {
      loose = replace_all(loose.substr(contains(loose, kLayersPart) ? loose.find(kLayersPart) : 0),
                          "*", ".*");
    }
    loose =
        replace_all(replace_all(loose, "qkv_proj", "[qkv]_proj"), "gate_up_proj", "(gate|up)_proj");
    loose_ = Regex(loose, Regex::Mode::kAnywhereInEitherCase);
  }

  bool names(const std::string& module) const {
    return strict_.fault().empty() && strict_.matches(module) == true;
  }
  bool may_name(const std::string& module) const {
    return is_class_ || !loose_.fault().empty() || loose_.matches(module) != false;
  }

 private:
  bool is_class_;
  Regex strict_;  // as its own library reads it
  Regex loose_;
};

std::vector<ModulePattern> exclusions_in(const Json& settings) {
  std::vector<ModulePattern> all;
  for (const std::string_view key :
       {"exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert"}) {
    for (const Json& entry : settings[key].items()) all.emplace_back(key, entry.text());
  }
  for (const std::string_view key : {"dynamic", "extra_config"}) {
    for (const std::string& entry : settings[key].keys()) {
      // Other entries give a module another width or group.
      if (entry.starts_with("-:") || settings[key][entry]["bits"].number() >= 16) {
        all.emplace_back(key, entry);
      }
    }
  }
  return all;
}

// Of compressed-tensors. Empty for any other method.
std::vector<ModulePattern> targets_in(const Json& settings) {
  std::vector<ModulePattern> all;
  for (const Json& group : settings["config_groups"].items()) {
    for (const Json& target : group["targets"].items()) all.emplace_back("targets", target.text());
  }
  return all;
}

bool may_name(std::span<const ModulePattern> patterns, const std::string& module) {
  return std::ranges::any_of(patterns,
                             [&](const ModulePattern& one) { return one.may_name(module); });
}

bool is_compressed_tensors(const Json& settings) {
  return settings["quant_method"].text() == "compressed-tensors";
}

// Until its status says so, compressed-tensors expects floats beside the scales.
bool expects_floats(const Json& settings) {
  return is_compressed_tensors(settings) &&
         (settings["quantization_status"].text() != "compressed" ||
          settings["format"].text() == "dense");
}

bool has_codes(const Weights& weights) {
  return std::ranges::any_of(weights.all(), [](const Weight& weight) {
    return weight.is_packed && weight.stored->dtype->codec == nullptr;
  });
}

// Whether every linear layer is packed but for the exclusions.
bool packs_every_linear(const Json& settings) {
  for (const Json& group : settings["config_groups"].items()) {
    if (group["weights"].is_object() &&
        std::ranges::count(group["targets"].items(), "Linear", &Json::text) != 0) {
      return true;
    }
  }
  const std::string method = lower_case(settings["quant_method"].text());
  if (method == "modelopt") return is_among(settings["quant_algo"].text(), "FP8 NVFP4");
  return is_among(method, "auto-round awq fbgemm_fp8 fp8 gptq") &&
         settings["modules_in_block_to_quantize"].items().empty() &&
         settings["inside_layer_modules"].items().empty();
}

// Only a model's code knows its classes, but these are linear layers in all. A vision tower or a
// layer for multi-token prediction is often left as floats without a word.
std::vector<std::string> float_projections(const Weights& weights,
                                           const std::set<std::string>& packed) {
  const auto stack_of = [](const std::string& module) {
    return module.substr(0, module.find(kLayersPart));
  };
  std::set<std::string> stacks;
  for (const std::string& module : packed) stacks.insert(stack_of(module));
  const double layers =
      config_of(weights.checkpoint())["num_hidden_layers"].number().value_or(INFINITY);
  const Regex projection(R"(.*layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj$)",
                         Regex::Mode::kAtStart);
  std::vector<std::string> floats;
  for (const Weight& weight : weights.all()) {
    const std::string module = stem_of(weight.name, ".weight");
    if (packed.contains(module) || projection.matches(module) != true) continue;
    const std::string stack = stack_of(module);
    if (stacks.contains(stack) &&
        std::strtod(&module[stack.size() + kLayersPart.size()], nullptr) < layers) {
      floats.push_back(module);
    }
  }
  return floats;
}

// Empty if there is none.
std::string packing_mismatch(const Weights& weights) {
  const Checkpoint& checkpoint = weights.checkpoint();
  const Json& settings = quantization_config(checkpoint.config());
  if (checkpoint.is_partial() || (expects_floats(settings) && !has_codes(weights))) return "";
  const std::vector<ModulePattern> targets = targets_in(settings);
  const std::vector<ModulePattern> exclusions = exclusions_in(settings);
  std::set<std::string> packed;
  for (const Weight& weight : weights.all()) {
    if (!weight.is_packed) continue;
    const std::string& module = *packed.insert(stem_of(weight.name, ".weight")).first;
    // transformers fuses experts under other names.
    if (contains(weight.name, ".experts.") || module.empty()) continue;
    const auto names_it = [&](const ModulePattern& one) { return one.names(module); };
    if (std::ranges::any_of(exclusions, names_it) ||
        (!targets.empty() && !may_name(targets, module))) {
      return fmt::format("leaves out \"{}\", which is packed", module);
    }
  }
  if (!packs_every_linear(settings)) return "";
  if (packed.empty()) return "says that weights are packed, and none is";
  std::vector<std::string> floats = float_projections(weights, packed);
  // The other methods leave the head alone.
  if (is_compressed_tensors(settings) && checkpoint.find("lm_head.weight") &&
      !packed.contains("lm_head")) {
    floats.emplace_back("lm_head");
  }
  for (const std::string& module : floats) {
    if (!may_name(exclusions, module)) {
      return fmt::format("does not leave out \"{}\", which is not packed", module);
    }
  }
  return "";
}

}  // namespace

void report_packing_mismatch(const Weights& found, const Weights& source, Verdict& verdict) {
  const std::string path = join_path(found.checkpoint().folder(), kConfigName);
  const auto is_mislabelled = [](const Weights& weights) {
    return expects_floats(quantization_config(weights.checkpoint().config())) && has_codes(weights);
  };
  if (is_mislabelled(found) && !is_mislabelled(source)) {
    verdict.problems.push_back(
        key_problem(ProblemKind::kDiffers, path, "quantization_status",
                    "is not \"compressed\", so transformers would not load the packed weights"));
  }
  const std::string cause = packing_mismatch(found);
  if (cause.empty() || cause == packing_mismatch(source)) return;
  verdict.problems.push_back(
      key_problem(ProblemKind::kDiffers, path, "quantization_config", cause));
}

}  // namespace kconv
