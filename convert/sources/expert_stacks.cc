#include "convert/sources/expert_stacks.h"

#include <utility>

#include "convert/graph/transforms.h"
#include "convert/sources/adapter_tensors.h"
#include "convert/sources/encoding.h"
#include "convert/sources/model_config.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A multimodal model goes by the type of its text model.
constexpr std::string_view kLlama4Types = "llama4 llama4_text";
constexpr std::string_view kQwenVlTypes = "qwen3_vl_moe qwen3_vl_moe_text";
constexpr std::string_view kTypesWithPlainStacks =
    "gemma4 gemma4_text granitemoe granitemoehybrid granitemoeshared mistral4";

uint64_t experts_in_stack(const ModelConfig& config) {
  for (const std::string_view key : {"num_experts", "n_routed_experts"}) {
    if (config.has(key)) return config.size(key);
  }
  return config.size("num_local_experts", 16);
}

// Qwen's release has them so too, and transformers turns back those that are not square.
bool has_inputs_first(const ModelConfig& config, const Shape& shape) {
  const std::string& type = config["model_type"].text();
  return is_among(type, kLlama4Types) || (is_among(type, kQwenVlTypes) && shape[1] != shape[2]);
}

// Takes each expert's matrices of these `roles` out of `singles`.
Weight take_stack(WeightsByName& singles, const std::string& prefix,
                  const std::vector<std::string_view>& roles, const ModelConfig& config) {
  const uint64_t experts = experts_in_stack(config);
  std::vector<TensorPtr> parts;
  Weight joined{};
  for (uint64_t i = 0; i < experts * roles.size(); ++i) {
    const std::string name =
        fmt::format("{}{}.{}_proj.weight", prefix, i / roles.size(), roles[i % roles.size()]);
    const auto node = singles.extract(name);
    if (node.empty() || !has_floats(node.mapped(), 2) ||
        (i != 0 && node.mapped().shape() != joined.shape())) {
      fail_input("{}: calls for \"{}\", which is missing or misshapen; download the model again",
                 config.origin(), name);
    }
    const Weight& part = node.mapped();
    parts.push_back(part.tensor);
    if (i == 0) {
      joined = part;
    } else {
      joined.stored_bytes += part.stored_bytes;
      joined.adapter_bytes += part.adapter_bytes;
      joined.is_packed |= part.is_packed;
      joined.is_adapted |= part.is_adapted;
    }
  }
  const Shape shape{experts, roles.size() * joined.shape()[0], joined.shape()[1]};
  joined.name = prefix + (roles.size() == 1 ? "down_proj" : "gate_up_proj");
  // Some of Gemma 4's have the name that vLLM gives the module.
  if (const size_t at = joined.name.find(".moe."); at != std::string::npos) {
    joined.name.replace(at, 5, ".");
  }
  joined.tensor = reshape(stack(std::move(parts)), shape);
  joined.scales = nullptr;
  if (!has_inputs_first(config, shape)) return joined;
  joined.tensor = transpose(joined.tensor);
  joined.group_weights = 1;  // the groups now run down the columns
  return joined;
}

}  // namespace

void stack_experts(const Checkpoint& checkpoint, std::vector<Weight>& weights) {
  const ModelConfig config(checkpoint.config(), join_path(checkpoint.folder(), kConfigName));
  const std::string& type = config["model_type"].text();
  const bool is_known = is_among(type, kLlama4Types) || is_among(type, kQwenVlTypes) ||
                        is_among(type, kTypesWithPlainStacks);
  if ((!is_known && type != "gpt_oss") || checkpoint.is_partial()) return;
  constexpr std::string_view kExperts = ".experts.";
  WeightsByName singles;
  std::erase_if(weights, [&](const Weight& weight) {
    return contains(weight.name, kExperts) && weight.name.ends_with(".weight") &&
           weight.shape().size() == 2 && singles.emplace(weight.name, weight).second;
  });
  // gpt-oss interleaves the gate's rows with the others, and has biases.
  for (const auto& [name, weight] : singles) {
    if (is_known && name.ends_with("_proj.weight")) continue;
    refuse_feature(*weight.stored, "is one expert's, in a form that would have to become a stack");
  }
  while (!singles.empty()) {
    const std::string& name = singles.begin()->first;
    const std::string prefix = name.substr(0, name.find(kExperts) + kExperts.size());
    weights.push_back(take_stack(singles, prefix, {"gate", "up"}, config));
    weights.push_back(take_stack(singles, prefix, {"down"}, config));
    if (const auto extra = singles.lower_bound(prefix);
        extra != singles.end() && extra->first.starts_with(prefix)) {
      fail_input("{}: has no place for \"{}\"; use the config that came with these weights",
                 config.origin(), extra->first);
    }
  }
}

}  // namespace kconv
