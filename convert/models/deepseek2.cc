// DeepSeek V2, V3 and R1, and Kimi K2 and K2.5: latent attention, and routed experts beside shared
// ones. V2 scores its experts by a softmax, and the others by sigmoids and a bias.
#include <fmt/format.h>

#include <charconv>

#include "convert/graph/transforms.h"
#include "convert/models/experts.h"
#include "convert/models/latent_attention.h"
#include "convert/models/rope.h"

namespace kconv {
namespace deepseek2 {
namespace {

constexpr std::array<std::string_view, 1> kV2ClassNames{"DeepseekV2ForCausalLM"};
constexpr std::array<std::string_view, 1> kV3ClassNames{"DeepseekV3ForCausalLM"};
// Moonshot's, and transformers'.
constexpr std::array<std::string_view, 2> kK25ClassNames{"KimiK25ForConditionalGeneration",
                                                         "Kimi_K25ForConditionalGeneration"};
constexpr std::array<std::string_view, 1> kV2ModelTypes{"deepseek_v2"};
constexpr std::array<std::string_view, 1> kV3ModelTypes{"deepseek_v3"};

constexpr std::string_view kV2Defaults = R"({
  "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
  "rope_theta": 1e4, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
  "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 0, "n_routed_experts": 64,
  "n_shared_experts": 2, "moe_intermediate_size": 1407, "routed_scaling_factor": 1.0,
  "attribute_map": {"n_routed_experts": "num_experts"}})";
constexpr std::string_view kV3Defaults = R"({
  "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
  "num_attention_heads": 128, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6,
  "rope_theta": 1e4, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
  "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3, "n_routed_experts": 256,
  "n_shared_experts": 1, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5,
  "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
  "num_nextn_predict_layers": 1, "attribute_map": {"n_routed_experts": "num_local_experts"}})";

// The architecture decides, since transformers saves no scoring_func.
bool is_v2(const ModelConfig& config) { return meant_architecture(config) == &kDeepseekV2; }

void map_attention(TensorMap& map, const LayerNames& names) {
  const LatentSizes n = LatentSizes::of(map.config());
  map.put(names.to + "attn_kv_b.weight", map_latent_projections(map, names));
  map.rename(names.from + "self_attn.o_proj", names.to + "attn_output",
             {map.config().size("hidden_size"), n.heads * n.value});
}

void map_experts(TensorMap& map, const LayerNames& names) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const uint64_t width = config.size("moe_intermediate_size");
  const uint64_t experts = config.size("n_routed_experts");
  const std::string from = names.from + "mlp.";
  map.rename(from + "gate", names.to + "ffn_gate_inp", {experts, hidden});
  if (!is_v2(config)) {
    map.put(names.to + "exp_probs_b.bias",
            map.take(from + "gate.e_score_correction_bias", {experts}));
  }
  map_routed_experts(map, from, names.to, experts, {width, hidden});
  if (const uint64_t shared = config.count("n_shared_experts", 0); shared != 0) {
    map_feed_forward(map, from + "shared_experts.", names.to, "_shexp", width * shared);
  }
}

// Other layers beyond the last mean that the config is another model's.
void drop_prediction_layers(TensorMap& map) {
  const uint64_t layers = map.config().size("num_hidden_layers");
  const uint64_t announced = map.config().count("num_nextn_predict_layers", 0);
  const std::string prefix = DecoderPaths::of(map.weights()).layers;
  map.drop("multi-token prediction", [&](std::string_view name) {
    uint64_t layer = 0;
    if (name.starts_with(prefix)) std::from_chars(name.begin() + prefix.size(), name.end(), layer);
    return layer >= layers && (layer < layers + announced ||
                               map.has(fmt::format("{}{}.eh_proj.weight", prefix, layer)));
  });
}

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  map_decoder(map, [&](uint64_t layer, const LayerNames& names) {
    map_attention(map, names);
    const bool has_experts = layer >= config.count("first_k_dense_replace") &&
                             layer % config.size("moe_layer_freq", 1) == 0;
    (has_experts ? map_experts : map_dense_layer)(map, names);
  });
  drop_prediction_layers(map);
}

void map_text_tensors(TensorMap& map) {
  map_tensors(map);
  drop_vision(map);
}

// Gives whether the router keeps to groups.
bool check_router(const ModelConfig& config) {
  if (!is_v2(config)) {
    config.allow_only("scoring_func", "sigmoid");
    config.allow_only("topk_method", "noaux_tc");
    return true;
  }
  config.allow_only("scoring_func", "softmax");
  // transformers ignores it, DeepSeek's code then leaves out the scale, and llama.cpp does neither.
  config.allow_only("norm_topk_prob", "false");
  if (config.text("topk_method", "greedy") == "group_limited_greedy") return true;
  config.allow_only("topk_method", "greedy");
  return false;
}

void describe_groups(const ModelConfig& config, bool has_groups, Model& model) {
  const uint64_t experts = config.size("n_routed_experts");
  const uint64_t groups = has_groups ? config.size("n_group") : 1;
  const uint64_t used_groups = has_groups ? config.size("topk_group") : 1;
  if (experts % groups != 0) config.refuse("n_group", "a divisor of n_routed_experts");
  if (used_groups > groups) config.refuse("topk_group", "at most n_group");
  if (config.size("num_experts_per_tok") > experts / groups * used_groups) {
    config.refuse("num_experts_per_tok", "at most the experts in the chosen groups");
  }
  // llama.cpp accepts only one spelling of groups that rule nothing out.
  const bool is_limited = used_groups < groups && groups < experts;
  model.set_count("expert_group_count", is_limited ? groups : 1);
  model.set_count("expert_group_used_count", is_limited ? used_groups : 1);
  if (!is_limited || !is_v2(config)) return;
  model.incompatibilities.emplace_back(
      "\"group_limited_greedy\" ranks a group by its best expert, but llama.cpp by its two best");
}

void describe_experts(const ModelConfig& config, Model& model) {
  config.allow_only("moe_layer_freq", "1");
  if (config.count("n_shared_experts", 0) == 0) config.refuse_unsupported("n_shared_experts");
  const bool has_groups = check_router(config);
  model.set_count("leading_dense_block_count", config.count("first_k_dense_replace"));
  describe_expert_counts(config, config.size("n_routed_experts"), model);
  model.set_count("expert_feed_forward_length", config.size("moe_intermediate_size"));
  model.set_count("expert_shared_count", config.size("n_shared_experts"));
  model.set_real("expert_weights_scale", config.positive("routed_scaling_factor"));
  model.metadata.set_bool(model.key("expert_weights_norm"), config.flag("norm_topk_prob", false));
  model.set_count("expert_gating_func", is_v2(config) ? kSoftmaxGating : kSigmoidGating);
  describe_groups(config, has_groups, model);
}

// Engines rotate pairs of neighbours, as DeepSeek's own code does.
void pair_neighbours(const ModelConfig& config, const LatentSizes& n, Model& model) {
  // V2's class has no such setting.
  if (is_v2(config)) return;
  if (config.is_null("rope_interleave")) config.allow_only("rope_interleave", "true");
  if (config.flag("rope_interleave", true)) return;
  for (auto& [name, tensor] : model.tensors) {
    if (name.ends_with("attn_q.weight") || name.ends_with("attn_q_b.weight")) {
      tensor = interleave_halves(tensor, n.own + n.shared, n.shared);
    } else if (name.ends_with("attn_kv_a_mqa.weight")) {
      tensor = interleave_halves(tensor, n.latent + n.shared, n.shared);
    }
  }
}

void describe_as(LatentLayout layout, const ModelConfig& config, Model& model) {
  const LatentSizes n = LatentSizes::of(config);
  config.allow_only("attention_bias", "false");
  config.allow_only("mlp_bias", "false");
  if (n.shared % 2 != 0) config.refuse("qk_rope_head_dim", "an even number");
  describe_decoder(config, model);
  model.set_count("attention.head_count_kv", layout == LatentLayout::kSplit ? 1 : n.heads);
  describe_latent_attention(n, model, layout);
  describe_experts(config, model);
  describe_rope(config, n.shared, true, model);
  pair_neighbours(config, n, model);

  const uint64_t layers = config.size("num_hidden_layers");
  const bool seems_lite =
      layers == 26 || layers == 27 || (layers == 48 && config.size("vocab_size") == 128256);
  if (n.query_rank != 0 && seems_lite) {
    model.incompatibilities.push_back(fmt::format(
        "\"q_lora_rank\" is set, but llama.cpp takes a model of {} layers for DeepSeek-V2-Lite, "
        "which has none",
        layers));
  }
}

void describe_unsplit(const ModelConfig& config, Model& model) {
  describe_as(LatentLayout::kUnsplit, config, model);
}

void describe(const ModelConfig& config, Model& model) {
  describe_as(LatentLayout::kSplit, config, model);
  std::vector<NamedTensor> tensors;
  for (NamedTensor& named : model.tensors) {
    if (!named.name.ends_with("attn_kv_b.weight")) {
      tensors.push_back(std::move(named));
      continue;
    }
    const std::string block = named.name.substr(0, named.name.rfind("attn_"));
    for (NamedTensor& half : split_expansion(named.tensor, LatentSizes::of(config), block)) {
      tensors.push_back(std::move(half));
    }
  }
  model.tensors = std::move(tensors);
}

std::array<std::string, 3> expert_weight_names(uint32_t layer, uint32_t expert) {
  const std::string prefix = fmt::format("{}.mlp.experts.{}.", layer, expert);
  return {prefix + "gate_proj.weight", prefix + "down_proj.weight", prefix + "up_proj.weight"};
}

ExpertLayout expert_layout(const ModelConfig& config) {
  config.allow_only("moe_layer_freq", "1");
  return {static_cast<uint32_t>(config.count("first_k_dense_replace")),
          static_cast<uint32_t>(config.size("num_hidden_layers")),
          static_cast<uint32_t>(config.size("n_routed_experts")),
          config.size("moe_intermediate_size") * config.size("hidden_size"), expert_weight_names};
}

constexpr Architecture member(std::span<const std::string_view> class_names,
                              std::span<const std::string_view> model_types,
                              std::string_view defaults, void (*map)(TensorMap&)) {
  return {class_names,   model_types, defaults,        map, "deepseek2", describe,
          expert_layout, nullptr,     describe_unsplit};
}

}  // namespace
}  // namespace deepseek2

const Architecture kDeepseekV2 =
    deepseek2::member(deepseek2::kV2ClassNames, deepseek2::kV2ModelTypes, deepseek2::kV2Defaults,
                      deepseek2::map_tensors);
const Architecture kDeepseekV3 =
    deepseek2::member(deepseek2::kV3ClassNames, deepseek2::kV3ModelTypes, deepseek2::kV3Defaults,
                      deepseek2::map_tensors);
const Architecture kKimiK25 = deepseek2::member(
    deepseek2::kK25ClassNames, {}, deepseek2::kV3Defaults, deepseek2::map_text_tensors);

}  // namespace kconv
