// DeepSeek V3 and Kimi K2: latent attention, and routed experts beside shared ones.
#include <fmt/core.h>

#include <charconv>

#include "convert/graph/transforms.h"
#include "convert/models/latent_attention.h"
#include "convert/models/rope.h"

namespace kconv {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"DeepseekV3ForCausalLM"};

void map_attention(TensorMap& map, const LayerNames& names) {
  const LatentSizes n = LatentSizes::of(map.config());
  for (NamedTensor& half : split_expansion(map_latent_projections(map, names), n, names.to)) {
    map.put(std::move(half.name), std::move(half.tensor));
  }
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
  map.put(names.to + "exp_probs_b.bias",
          map.take(from + "gate.e_score_correction_bias", {experts}));

  const auto put = [&](std::string_view role, TensorPtr tensor) {
    map.put(fmt::format("{}ffn_{}_exps.weight", names.to, role), std::move(tensor));
  };
  if (map.has(from + "experts.gate_up_proj")) {
    const TensorPtr fused = map.take(from + "experts.gate_up_proj", {experts, 2 * width, hidden});
    put("gate", slice_groups(fused, experts, 0, width));
    put("up", slice_groups(fused, experts, width, width));
    put("down", map.take(from + "experts.down_proj", {experts, hidden, width}));
  } else {
    for (const std::string_view role : {"gate", "up", "down"}) {
      const Shape shape = role == "down" ? Shape{hidden, width} : Shape{width, hidden};
      std::vector<TensorPtr> parts;
      for (uint64_t expert = 0; expert < experts; ++expert) {
        parts.push_back(
            map.take(fmt::format("{}experts.{}.{}_proj.weight", from, expert, role), shape));
      }
      put(role, stack(std::move(parts)));
    }
  }
  map_feed_forward(map, from + "shared_experts.", names.to, "_shexp",
                   width * config.size("n_shared_experts"));
}

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  map_decoder(map, [&](uint64_t layer, const LayerNames& names) {
    map_attention(map, names);
    if (layer >= config.count("first_k_dense_replace") &&
        layer % config.size("moe_layer_freq", 1) == 0) {
      map_experts(map, names);
    } else {
      map_feed_forward(map, names.from + "mlp.", names.to, "", config.size("intermediate_size"));
    }
  });
  const uint64_t layers = config.size("num_hidden_layers");
  map.drop("multi-token prediction", [&](std::string_view name) {
    constexpr std::string_view kPrefix = "model.layers.";
    uint64_t layer = 0;
    if (name.starts_with(kPrefix)) {
      std::from_chars(name.begin() + kPrefix.size(), name.end(), layer);
    }
    // Layers beyond those that the config announces mean that it is another model's config.
    return layer >= layers && layer < layers + config.count("num_nextn_predict_layers", 1);
  });
}

void describe_experts(const ModelConfig& config, Model& model) {
  config.allow_only("moe_layer_freq", "1");
  config.allow_only("scoring_func", "sigmoid");
  config.allow_only("topk_method", "noaux_tc");
  const uint64_t experts = config.size("n_routed_experts");
  const uint64_t groups = config.size("n_group");
  const uint64_t used_groups = config.size("topk_group");
  if (experts % groups != 0) config.refuse("n_group", "a divisor of n_routed_experts");
  if (used_groups > groups) config.refuse("topk_group", "at most n_group");
  if (config.size("num_experts_per_tok") > experts / groups * used_groups) {
    config.refuse("num_experts_per_tok", "at most the experts in the chosen groups");
  }
  model.set_count("leading_dense_block_count", config.count("first_k_dense_replace"));
  model.set_count("expert_count", experts);
  model.set_count("expert_used_count", config.size("num_experts_per_tok"));
  model.set_count("expert_feed_forward_length", config.size("moe_intermediate_size"));
  model.set_count("expert_shared_count", config.size("n_shared_experts"));
  model.set_real("expert_weights_scale", config.positive("routed_scaling_factor"));
  model.metadata.set_bool(model.key("expert_weights_norm"), config.flag("norm_topk_prob", true));
  model.set_count("expert_gating_func", kSigmoidGating);
  // Choosing every group is no grouping, and llama.cpp accepts only that spelling of it.
  model.set_count("expert_group_count", used_groups == groups ? 1 : groups);
  model.set_count("expert_group_used_count", used_groups == groups ? 1 : used_groups);
}

void describe(const ModelConfig& config, Model& model) {
  const LatentSizes n = LatentSizes::of(config);
  config.allow_only("rope_interleave", "true");
  if (n.shared % 2 != 0) config.refuse("qk_rope_head_dim", "an even number");
  describe_decoder(config, model);
  model.set_count("attention.head_count_kv", 1);
  describe_latent_attention(n, model);
  describe_experts(config, model);
  describe_rope(config, n.shared, true, model);

  const uint64_t layers = config.size("num_hidden_layers");
  if (n.query_rank != 0 && (layers == 26 || layers == 27)) {
    model.notes.push_back(fmt::format(
        "llama.cpp takes a model of {} layers for DeepSeek-V2-Lite, and will not load this one",
        layers));
  }
}

std::array<std::string, 3> expert_weight_names(uint32_t layer, uint32_t expert) {
  const std::string prefix = fmt::format("model.layers.{}.mlp.experts.{}.", layer, expert);
  return {prefix + "gate_proj.weight", prefix + "down_proj.weight", prefix + "up_proj.weight"};
}

ExpertLayout expert_layout(const ModelConfig& config) {
  config.allow_only("moe_layer_freq", "1");
  return {static_cast<uint32_t>(config.count("first_k_dense_replace")),
          static_cast<uint32_t>(config.size("num_hidden_layers")),
          static_cast<uint32_t>(config.size("n_routed_experts")),
          config.size("moe_intermediate_size") * config.size("hidden_size"), expert_weight_names};
}

}  // namespace

const Architecture kDeepseek2{kClassNames, map_tensors, "deepseek2", describe, expert_layout};

}  // namespace kconv
