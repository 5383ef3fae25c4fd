// Qwen2 with a norm on each head of the queries and keys.
#include "convert/models/qwen3.h"

#include "convert/models/grouped_attention.h"

namespace kconv {
namespace qwen3 {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"Qwen3ForCausalLM"};
constexpr std::array<std::string_view, 1> kModelTypes{"qwen3"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
  "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
  "sliding_window": 4096, "max_window_layers": 28})";

void map_tensors(TensorMap& map) {
  map_decoder(map, [&](uint64_t, const LayerNames& names) {
    map_qwen3_attention(map, names);
    map_dense_layer(map, names);
  });
}

void describe(const ModelConfig& config, Model& model) {
  describe_qwen3(config, config.count("max_window_layers"), model);
}

}  // namespace
}  // namespace qwen3

void map_qwen3_attention(TensorMap& map, const LayerNames& names) {
  const bool has_biases = map.config().flag("attention_bias", false);
  map_grouped_attention(
      map, names,
      {.has_input_biases = has_biases, .has_output_bias = has_biases, .normalizes_heads = true});
}

void describe_qwen3(const ModelConfig& config, std::optional<uint64_t> first_windowed_layer,
                    Model& model) {
  describe_decoder(config, model);
  describe_grouped_attention(config, model);
  if (config.flag("use_sliding_window", false)) {
    describe_window(config, first_windowed_layer, model);
  }
  if (!config.flag("attention_bias", false)) return;
  model.incompatibilities.emplace_back(
      "\"attention_bias\" is true, but llama.cpp loads no Qwen3 with an output bias");
}

const Architecture kQwen3{
    qwen3::kClassNames, qwen3::kModelTypes, qwen3::kDefaults, qwen3::map_tensors, "qwen3",
    qwen3::describe};

}  // namespace kconv
