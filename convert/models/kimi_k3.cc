// Kimi K3 and K3.1: linear and latent attention layers, and experts that work in a narrower space.
#include <fmt/core.h>

#include <algorithm>

#include "convert/models/architecture.h"

namespace kconv {
namespace {

constexpr std::array<std::string_view, 2> kClassNames{"KimiK3ForConditionalGeneration",
                                                      "KimiK31ForConditionalGeneration"};

struct Expected {
  std::string_view name;
  Shape shape;
};

void take_all(TensorMap& map, const std::string& prefix, std::initializer_list<Expected> tensors) {
  for (const Expected& tensor : tensors) map.take(prefix + std::string(tensor.name), tensor.shape);
}

// The config's lists count layers from 1.
bool lists_layer(const Json& list, uint64_t layer) {
  return std::ranges::any_of(list.items(),
                             [&](const Json& item) { return item.count() == layer + 1; });
}

void map_linear_attention(TensorMap& map, const std::string& prefix) {
  const ModelConfig settings = map.config().section("linear_attn_config");
  const uint64_t hidden = map.config().size("hidden_size");
  const uint64_t heads = settings.size("num_heads");
  const uint64_t head = settings.size("head_dim");
  const uint64_t all = heads * head;
  const Shape kernel{all, 1, settings.size("short_conv_kernel_size")};
  take_all(map, prefix,
           {{"q_proj.weight", {all, hidden}},
            {"k_proj.weight", {all, hidden}},
            {"v_proj.weight", {all, hidden}},
            {"g_proj.weight", {all, hidden}},
            {"q_conv1d.weight", kernel},
            {"k_conv1d.weight", kernel},
            {"v_conv1d.weight", kernel},
            {"f_a_proj.weight", {head, hidden}},
            {"f_b_proj.weight", {all, head}},
            {"b_proj.weight", {heads, hidden}},
            {"dt_bias", {all}},
            {"o_norm.weight", {head}},
            {"o_proj.weight", {hidden, all}}});
  map.take(prefix + "A_log");  // one value for each head, then any amount of padding
}

void map_latent_attention(TensorMap& map, const std::string& prefix) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const uint64_t heads = config.size("num_attention_heads");
  const uint64_t query_rank = config.size("q_lora_rank");
  const uint64_t latent = config.size("kv_lora_rank");
  const uint64_t own = config.size("qk_nope_head_dim");
  const uint64_t shared = config.size("qk_rope_head_dim");
  const uint64_t value = config.size("v_head_dim");
  take_all(map, prefix,
           {{"q_a_proj.weight", {query_rank, hidden}},
            {"q_a_layernorm.weight", {query_rank}},
            {"q_b_proj.weight", {heads * (own + shared), query_rank}},
            {"kv_a_proj_with_mqa.weight", {latent + shared, hidden}},
            {"kv_a_layernorm.weight", {latent}},
            {"kv_b_proj.weight", {heads * (own + value), latent}},
            {"g_proj.weight", {heads * value, hidden}},
            {"o_proj.weight", {hidden, heads * value}}});
}

void map_feed_forward(TensorMap& map, const std::string& prefix, uint64_t width) {
  const uint64_t hidden = map.config().size("hidden_size");
  take_all(map, prefix,
           {{"gate_proj.weight", {width, hidden}},
            {"up_proj.weight", {width, hidden}},
            {"down_proj.weight", {hidden, width}}});
}

void map_experts(TensorMap& map, const std::string& prefix) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const uint64_t experts = config.size("num_experts");
  const uint64_t width = config.size("moe_intermediate_size");
  const uint64_t narrow = config.size("routed_expert_hidden_size");
  take_all(map, prefix,
           {{"gate.weight", {experts, hidden}},
            {"gate.e_score_correction_bias", {experts}},
            {"routed_expert_down_proj.weight", {narrow, hidden}},
            {"routed_expert_up_proj.weight", {hidden, narrow}},
            {"routed_expert_norm.weight", {narrow}}});
  map_feed_forward(map, prefix + "shared_experts.", width * config.size("num_shared_experts"));
  for (uint64_t expert = 0; expert < experts; ++expert) {
    take_all(map, fmt::format("{}experts.{}.", prefix, expert),
             {{"w1.weight", {width, narrow}},
              {"w2.weight", {narrow, width}},
              {"w3.weight", {width, narrow}}});
  }
}

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const Shape embedding{config.size("vocab_size"), hidden};
  take_all(map, "language_model.",
           {{"model.embed_tokens.weight", embedding},
            {"model.norm.weight", {hidden}},
            {"model.output_attn_res_norm.weight", {hidden}},
            {"model.output_attn_res_proj.weight", {1, hidden}},
            {"lm_head.weight", embedding}});
  for (uint64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string prefix = fmt::format("language_model.model.layers.{}.", layer);
    take_all(map, prefix,
             {{"input_layernorm.weight", {hidden}},
              {"post_attention_layernorm.weight", {hidden}},
              {"self_attention_res_norm.weight", {hidden}},
              {"self_attention_res_proj.weight", {1, hidden}},
              {"mlp_res_norm.weight", {hidden}},
              {"mlp_res_proj.weight", {1, hidden}}});
    const bool is_latent = lists_layer(config["linear_attn_config"]["full_attn_layers"], layer);
    (is_latent ? map_latent_attention : map_linear_attention)(map, prefix + "self_attn.");
    if (lists_layer(config["dsa_config"]["dsa_layers"], layer)) {
      for (const char* name :
           {"wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias"}) {
        map.take(prefix + "self_attn.indexer." + name);
      }
    }
    if (layer < config.count("first_k_dense_replace")) {
      map_feed_forward(map, prefix + "mlp.", config.size("intermediate_size"));
    } else {
      map_experts(map, prefix + "block_sparse_moe.");
    }
  }
  map.drop("vision", [](std::string_view name) {
    return name.starts_with("vision_tower.") || name.starts_with("mm_projector.");
  });
}

std::array<std::string, 3> expert_weight_names(uint32_t layer, uint32_t expert) {
  const std::string prefix =
      fmt::format("language_model.model.layers.{}.block_sparse_moe.experts.{}.", layer, expert);
  return {prefix + "w1.weight", prefix + "w2.weight", prefix + "w3.weight"};
}

ExpertLayout expert_layout(const ModelConfig& config) {
  config.allow_only("moe_layer_freq", "1");
  return {static_cast<uint32_t>(config.count("first_k_dense_replace")),
          static_cast<uint32_t>(config.size("num_hidden_layers")),
          static_cast<uint32_t>(config.size("num_experts")),
          config.size("moe_intermediate_size") * config.size("routed_expert_hidden_size"),
          expert_weight_names};
}

}  // namespace

const Architecture kKimiK3{kClassNames, map_tensors, "", nullptr, expert_layout};

}  // namespace kconv
