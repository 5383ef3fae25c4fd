// Kimi K3 and K3.1: linear and latent attention layers, and experts that work in a narrower space.
// Tensors and keys are named here in the order that a spine has them.
#include "convert/models/kimi_k3.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/graph/transforms.h"
#include "convert/models/experts.h"
#include "convert/models/latent_attention.h"
#include "convert/text.h"

namespace kconv {
namespace kimi_k3 {
namespace {

constexpr std::array<std::string_view, 2> kClassNames{"KimiK3ForConditionalGeneration",
                                                      "KimiK31ForConditionalGeneration"};

// The config's lists count layers from 1.
bool lists_layer(const Json& list, uint64_t layer) {
  return std::ranges::any_of(list.items(),
                             [&](const Json& item) { return item.count() == layer + 1; });
}

bool is_latent_layer(const ModelConfig& config, uint64_t layer) {
  return lists_layer(config["linear_attn_config"]["full_attn_layers"], layer);
}

// The two vectors whose product scores the residual streams.
void map_residual_mix(TensorMap& map, const std::string& from, const std::string& to) {
  const uint64_t hidden = map.config().size("hidden_size");
  map.rename(from + "_norm", to + "_norm", {hidden});
  map.put(to + "_proj.weight", reshape(map.take(from + "_proj.weight", {1, hidden}), {hidden}));
}

void map_linear_attention(TensorMap& map, const LayerNames& names) {
  const ModelConfig settings = map.config().section("linear_attn_config");
  const uint64_t hidden = map.config().size("hidden_size");
  const uint64_t heads = settings.size("num_heads");
  const uint64_t head = settings.size("head_dim");
  const uint64_t all = heads * head;
  const std::string from = names.from + "self_attn.";
  const std::string to = names.to + "kda_";
  for (const char* role : {"q", "k", "v"}) {
    map.rename(from + role + "_proj", to + role, {all, hidden});
  }
  for (const char* role : {"q", "k", "v"}) {
    map.rename(from + role + "_conv1d", to + role + "_conv",
               {all, 1, settings.size("short_conv_kernel_size")});
  }
  map.rename(from + "f_a_proj", to + "f_a", {head, hidden});
  map.rename(from + "f_b_proj", to + "f_b", {all, head});
  map.rename(from + "b_proj", to + "beta", {heads, hidden});
  map.rename(from + "g_proj", to + "gate", {all, hidden});
  // One value for each head, then any amount of padding.
  const uint64_t padded = std::max(map.take(from + "A_log")->columns(), heads);
  map.put(to + "a_log.weight", map.take(from + "A_log", {padded}));
  map.put(to + "dt_bias.weight", map.take(from + "dt_bias", {all}));
  map.rename(from + "o_norm", to + "o_norm", {head});
  map.rename(from + "o_proj", to + "output", {hidden, all});
}

void map_latent_attention(TensorMap& map, const LayerNames& names) {
  const LatentSizes n = LatentSizes::of(map.config());
  const uint64_t hidden = map.config().size("hidden_size");
  map.put(names.to + "attn_kv_b.weight", map_latent_projections(map, names));
  map.rename(names.from + "self_attn.g_proj", names.to + "attn_gate", {n.heads * n.value, hidden});
  map.rename(names.from + "self_attn.o_proj", names.to + "attn_output",
             {hidden, n.heads * n.value});
}

void map_indexer(TensorMap& map, const LayerNames& names) {
  const ModelConfig settings = map.config().section("dsa_config");
  const uint64_t hidden = map.config().size("hidden_size");
  const uint64_t heads = settings.size("index_num_heads");
  const uint64_t head = settings.size("index_head_dim");
  const std::string from = names.from + "self_attn.indexer.";
  const std::string to = names.to + "indexer.";
  map.rename(from + "wq_b", to + "wq_b", {heads * head, map.config().size("q_lora_rank")});
  map.rename(from + "wk", to + "wk", {head, hidden});
  map.rename(from + "weights_proj", to + "weights_proj", {heads, hidden});
  map.rename(from + "k_norm", to + "k_norm", {head});
  map.rename_bias(from + "k_norm", to + "k_norm", head);
}

std::array<std::string, 3> expert_weight_names(uint32_t layer, uint32_t expert) {
  const std::string prefix = fmt::format("{}.block_sparse_moe.experts.{}.", layer, expert);
  return {prefix + "w1.weight", prefix + "w2.weight", prefix + "w3.weight"};
}

void map_experts(TensorMap& map, const LayerNames& names) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const uint64_t experts = config.size("num_experts");
  const uint64_t width = config.size("moe_intermediate_size");
  const uint64_t narrow = config.size("routed_expert_hidden_size");
  const std::string from = names.from + "block_sparse_moe.";
  map.rename(from + "gate", names.to + "ffn_gate_inp", {experts, hidden});
  map.put(names.to + "exp_probs_b.bias",
          map.take(from + "gate.e_score_correction_bias", {experts}));
  map.rename(from + "routed_expert_down_proj", names.to + "moe_latent_down", {narrow, hidden});
  map.rename(from + "routed_expert_norm", names.to + "moe_latent_norm", {narrow});
  map.rename(from + "routed_expert_up_proj", names.to + "moe_latent_up", {hidden, narrow});
  map_feed_forward(map, from + "shared_experts.", names.to, "_shexp",
                   width * config.size("num_shared_experts"));
  map_routed_experts(map, from, names.to, experts, {width, narrow});
}

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const Shape embedding{config.size("vocab_size"), hidden};
  const std::string root = "language_model.model.";
  map.rename(root + "embed_tokens", "token_embd", embedding);
  map.rename(root + "norm", "output_norm", {hidden});
  map_residual_mix(map, root + "output_attn_res", "output_res");
  map.rename("language_model.lm_head", "output", embedding);
  for (uint64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const LayerNames names{fmt::format("{}layers.{}.", root, layer), fmt::format("blk.{}.", layer)};
    map.rename(names.from + "input_layernorm", names.to + "attn_norm", {hidden});
    map.rename(names.from + "post_attention_layernorm", names.to + "ffn_norm", {hidden});
    map_residual_mix(map, names.from + "self_attention_res", names.to + "res_attn");
    map_residual_mix(map, names.from + "mlp_res", names.to + "res_ffn");
    (is_latent_layer(config, layer) ? map_latent_attention : map_linear_attention)(map, names);
    if (lists_layer(config["dsa_config"]["dsa_layers"], layer)) map_indexer(map, names);
    if (layer < config.count("first_k_dense_replace")) {
      map_dense_layer(map, names);
    } else {
      map_experts(map, names);
    }
  }
  drop_vision(map);
}

// Each of these would select other mathematics, and neither dialect has a key to say so.
void refuse_other_variants(const ModelConfig& config) {
  config.allow_only("hidden_act", "situ");
  config.allow_only("moe_router_activation_func", "sigmoid");
  for (const char* key :
       {"mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm", "moe_renormalize"}) {
    config.allow_only(key, "true");
  }
  for (const char* key : {"num_expert_group", "topk_group", "moe_layer_freq"}) {
    config.allow_only(key, "1");
  }
  config.allow_only("num_nextn_predict_layers", "0");
  config.allow_only("num_key_value_heads", std::to_string(config.size("num_attention_heads")));
  config.section("linear_attn_config").allow_only("use_full_rank_gate", "true");
  const ModelConfig indexer = config.section("dsa_config");
  indexer.allow_only("index_k_norm_type", "layernorm");
  indexer.allow_only("index_norm_eps", "1e-06");
  indexer.allow_only("index_rope_dim", "0");
  indexer.allow_only("index_topk_freq", "1");
  // Engines disagree on what a latent layer without an indexer of its own attends to.
  const Json& indexed = indexer["dsa_layers"];
  for (uint64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    if (!indexed.items().empty() && lists_layer(indexed, layer) != is_latent_layer(config, layer)) {
      indexer.refuse_unsupported("dsa_layers");
    }
  }
  if (config.size("num_experts_per_token") > config.size("num_experts")) {
    config.refuse("num_experts_per_token", "at most num_experts");
  }
}

void describe_settings(const ModelConfig& config, Model& model) {
  refuse_other_variants(config);
  const ModelConfig linear = config.section("linear_attn_config");
  const LatentSizes n = LatentSizes::of(config);
  model.set_count("block_count", config.size("num_hidden_layers"));
  model.metadata.set_u64(model.key("context_length"), config.size("max_position_embeddings"));
  model.set_count("embedding_length", config.size("hidden_size"));
  model.set_count("vocab_size", config.size("vocab_size"));
  model.set_count("feed_forward_length", config.size("intermediate_size"));
  model.set_count("expert_feed_forward_length", config.size("moe_intermediate_size"));
  model.set_count("expert_count", config.size("num_experts"));
  model.set_count("expert_used_count", config.size("num_experts_per_token"));
  model.set_count("expert_shared_count", config.size("num_shared_experts"));
  model.set_count("expert_shared_feed_forward_length",
                  config.size("moe_intermediate_size") * config.size("num_shared_experts"));
  model.set_count("routed_latent_length", config.size("routed_expert_hidden_size"));
  model.set_count("leading_dense_block_count", config.count("first_k_dense_replace"));
  model.set_real("expert_weights_scale", config.positive("routed_scaling_factor"));
  model.metadata.set_bool(model.key("expert_weights_norm"), true);
  model.set_count("attention.head_count", n.heads);
  model.set_count("attention.key_length", n.own + n.shared);
  model.set_count("attention.value_length", n.value);
  model.set_count("attention.nope_dimension_count", n.own);
  model.set_count("attention.rope_dimension_count", n.shared);
  model.metadata.set_bool(model.key("attention.rope_applied"), false);
  model.set_count("attention.q_lora_rank", config.size("q_lora_rank"));
  model.set_count("attention.kv_lora_rank", n.latent);
  model.set_real("attention.layer_norm_rms_epsilon", config.positive("rms_norm_eps"));
  model.set_count("linear_attention.head_count", linear.size("num_heads"));
  model.set_count("linear_attention.head_dimension", linear.size("head_dim"));
  model.set_count("linear_attention.conv_kernel", linear.size("short_conv_kernel_size"));
  model.set_real("linear_attention.gate_lower_bound", linear.real("gate_lower_bound"));
  model.set_count("residual.block_size", config.size("attn_res_block_size"));
  model.set_real("activation.situ_beta", config.positive("activation_situ_beta"));
  model.set_real("activation.situ_linear_beta", config.positive("activation_situ_linear_beta"));
}

void describe(const ModelConfig& config, Model& model) {
  describe_settings(config, model);
  if (!config["dsa_config"]["dsa_layers"].items().empty()) {
    model.set_count(kIndexerTopKKey, config.section("dsa_config").size("index_topk"));
  }
  translate_kimi_k3(model);
  // A template among the source's files takes this one's place.
  model.metadata.set_string("tokenizer.chat_template", kKimiK3ChatTemplate);
}

void describe_spine(const ModelConfig& config, const SpineLabels& labels, Model& model) {
  constexpr uint32_t kQ8_0FileType = 7;
  model.metadata.set_string("general.name", labels.name);
  model.metadata.set_u32("general.file_type", kQ8_0FileType);
  describe_settings(config, model);
  labels.store.write(model.metadata);
  write_ds4_special_ids(labels.vocabulary, model.metadata);
  std::vector<uint32_t> kinds(config.size("num_hidden_layers"));
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    kinds[layer] = is_latent_layer(config, layer) ? 1 : 0;
  }
  model.metadata.set_u32s(model.key("layer_types"), kinds);
  write_ds4_tokens(labels.vocabulary, model.metadata);
  std::erase_if(model.tensors,
                [](const NamedTensor& named) { return contains(named.name, ".indexer."); });
}

ExpertLayout expert_layout(const ModelConfig& config) {
  config.allow_only("moe_layer_freq", "1");
  return {static_cast<uint32_t>(config.count("first_k_dense_replace")),
          static_cast<uint32_t>(config.size("num_hidden_layers")),
          static_cast<uint32_t>(config.size("num_experts")),
          config.size("moe_intermediate_size") * config.size("routed_expert_hidden_size"),
          expert_weight_names};
}

constexpr SpineDialect kDs4{"Kimi K3", describe_spine, translate_kimi_k3};

}  // namespace
}  // namespace kimi_k3

const Architecture kKimiK3{kimi_k3::kClassNames,
                           {},
                           "{}",
                           kimi_k3::map_tensors,
                           "kimi-k3",
                           kimi_k3::describe,
                           kimi_k3::expert_layout,
                           &kimi_k3::kDs4};

}  // namespace kconv
