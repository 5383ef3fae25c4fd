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

constexpr std::string_view kExperts = ".experts.";

// A multimodal model goes by the type of its text model.
constexpr std::string_view kLlama4Types = "llama4 llama4_text";
constexpr std::string_view kQwenVlTypes = "qwen3_vl_moe qwen3_vl_moe_text";
constexpr std::string_view kTypesWithPlainStacks =
    "diffusion_gemma diffusion_gemma_text gemma4 gemma4_text granitemoe granitemoe_swa "
    "granitemoehybrid granitemoeshared hy_v4 hy_v4_vl hy_v4_vl_text inkling2 inkling2_loop "
    "inkling2_loop_text inkling2_text inkling_mm_model inkling_text lara_mini mistral4 muse_spark "
    "muse_spark_text zaya";
// transformers joins their single experts itself, but only under the names w1, w2 and w3.
constexpr std::string_view kTypesWithNumberedMatrices =
    "deepseek_v4 kimi_linear lfm2_moe minimax minimax_m2 mixtral phimoe";
// Their releases have those names too, but only stacks load in every class.
constexpr std::string_view kTypesWithEither =
    "minimax_m3_vl minimax_m3_vl_text mistral_large4 mistral_large4_text";
// These have biases, interleaved rows, no gate, or other names or axes.
constexpr std::string_view kTypesWithOtherStacks =
    "aria aria_text ergo gpt_oss openai_privacy_filter step3p5 step3p7";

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
  joined.has_quantizers_layout = true;
  if (!has_inputs_first(config, shape)) return joined;
  joined.tensor = transpose(joined.tensor);
  joined.group_weights = 1;  // the groups now run down the columns
  return joined;
}

void number_matrices(std::vector<Weight>& weights) {
  for (Weight& weight : weights) {
    if (!contains(weight.name, kExperts)) continue;
    for (const auto& [role, number] : {std::pair(".gate_proj.weight", ".w1.weight"),
                                       {".down_proj.weight", ".w2.weight"},
                                       {".up_proj.weight", ".w3.weight"}}) {
      if (!weight.name.ends_with(role)) continue;
      weight.name = stem_of(weight.name, role) + number;
      weight.has_quantizers_layout = true;
    }
  }
}

}  // namespace

void stack_experts(const Checkpoint& checkpoint, std::vector<Weight>& weights) {
  const ModelConfig config(checkpoint.config(), join_path(checkpoint.folder(), kConfigName));
  const std::string& type = config["model_type"].text();
  if (is_among(type, kTypesWithNumberedMatrices)) number_matrices(weights);
  const bool is_known = is_among(type, kLlama4Types) || is_among(type, kQwenVlTypes) ||
                        is_among(type, kTypesWithPlainStacks) || is_among(type, kTypesWithEither);
  if ((!is_known && !is_among(type, kTypesWithOtherStacks)) || checkpoint.is_partial()) return;
  WeightsByName singles;
  std::erase_if(weights, [&](const Weight& weight) {
    const std::string& name = weight.name;
    if (!contains(name, kExperts) || !name.ends_with(".weight") || weight.shape().size() != 2) {
      return false;
    }
    if (is_known && name.ends_with("_proj.weight")) return singles.emplace(name, weight).second;
    // Plain ones may be for the model's own code, and stay what they are in the source.
    if (!weight.is_packed || is_among(type, kTypesWithEither)) return false;
    refuse_feature(*weight.stored, "is one expert's, in a form that would have to become a stack");
  });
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
