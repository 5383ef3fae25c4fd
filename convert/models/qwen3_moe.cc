// Qwen3 with routed experts.
#include <algorithm>

#include "convert/models/experts.h"
#include "convert/models/qwen3.h"

namespace kconv {
namespace qwen3_moe {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"Qwen3MoeForCausalLM"};
constexpr std::array<std::string_view, 1> kModelTypes{"qwen3_moe"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
  "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
  "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096, "moe_intermediate_size": 768,
  "num_experts_per_tok": 8, "num_experts": 128,
  "attribute_map": {"num_experts": "num_local_experts"}})";

bool is_dense(const ModelConfig& config, uint64_t layer) {
  return (layer + 1) % config.size("decoder_sparse_step", 1) != 0 ||
         std::ranges::any_of(config["mlp_only_layers"].items(), [&](const Json& item) {
           return item.number() == static_cast<double>(layer);
         });
}

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const uint64_t experts = config.size("num_experts");
  map_decoder(map, [&](uint64_t layer, const LayerNames& names) {
    map_qwen3_attention(map, names);
    if (is_dense(config, layer)) return map_dense_layer(map, names);
    map.rename(names.from + "mlp.gate", names.to + "ffn_gate_inp", {experts, hidden});
    map_routed_experts(map, names.from + "mlp.", names.to, experts,
                       {config.size("moe_intermediate_size"), hidden});
  });
}

void describe(const ModelConfig& config, Model& model) {
  config.allow_only("decoder_sparse_step", "1");
  for (uint64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    if (is_dense(config, layer)) config.refuse_unsupported("mlp_only_layers");
  }
  describe_qwen3(config, std::nullopt, model);
  describe_expert_counts(config, config.size("num_experts"), model);
  model.set_count("expert_feed_forward_length", config.size("moe_intermediate_size"));
  const bool normalizes = config.flag("norm_topk_prob", false);
  model.metadata.set_bool(model.key("expert_weights_norm"), normalizes);
  if (normalizes) return;
  model.incompatibilities.emplace_back(
      "\"norm_topk_prob\" is false, but llama.cpp always normalizes the experts' weights");
}

}  // namespace
}  // namespace qwen3_moe

const Architecture kQwen3Moe{qwen3_moe::kClassNames,
                             qwen3_moe::kModelTypes,
                             qwen3_moe::kDefaults,
                             qwen3_moe::map_tensors,
                             "qwen3moe",
                             qwen3_moe::describe};

}  // namespace kconv
