// Mistral with routed experts in every layer.
#include "convert/models/experts.h"
#include "convert/models/grouped_attention.h"

namespace kconv {
namespace mixtral {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"MixtralForCausalLM"};
constexpr std::array<std::string_view, 1> kModelTypes{"mixtral"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
  "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2, "num_local_experts": 8,
  "attribute_map": {"num_local_experts": "num_experts"}})";

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("hidden_size");
  const uint64_t experts = config.size("num_local_experts");
  map_decoder(map, [&](uint64_t, const LayerNames& names) {
    map_grouped_attention(map, names, {.interleaves_halves = true});
    const std::string from =
        names.from + (map.has(names.from + "mlp.gate.weight") ? "mlp." : "block_sparse_moe.");
    map.rename(from + "gate", names.to + "ffn_gate_inp", {experts, hidden});
    map_routed_experts(map, from, names.to, experts, {config.size("intermediate_size"), hidden});
  });
}

void describe(const ModelConfig& config, Model& model) {
  describe_decoder(config, model);
  describe_grouped_attention(config, model);
  describe_window(config, std::nullopt, model);
  describe_expert_counts(config, config.size("num_local_experts"), model);
}

}  // namespace
}  // namespace mixtral

const Architecture kMixtral{
    mixtral::kClassNames, mixtral::kModelTypes, mixtral::kDefaults, mixtral::map_tensors, "llama",
    mixtral::describe};

}  // namespace kconv
