// Qwen2 and Qwen2.5.
#include "convert/models/grouped_attention.h"

namespace kconv {
namespace qwen2 {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"Qwen2ForCausalLM"};
constexpr std::array<std::string_view, 1> kModelTypes{"qwen2"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
  "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096, "max_window_layers": 28})";

void map_tensors(TensorMap& map) {
  map_decoder(map, [&](uint64_t, const LayerNames& names) {
    map_grouped_attention(map, names, {.has_input_biases = true});
    map_dense_layer(map, names);
  });
}

void describe(const ModelConfig& config, Model& model) {
  describe_decoder(config, model);
  describe_grouped_attention(config, model);
  if (config.flag("use_sliding_window", false)) {
    describe_window(config, config.count("max_window_layers"), model);
  }
  const uint64_t head_size = model.metadata.count(model.key("attention.key_length"));
  if (head_size * config.size("num_attention_heads") == config.size("hidden_size")) return;
  model.incompatibilities.emplace_back(
      "\"head_dim\" times the number of heads is not \"hidden_size\", but llama.cpp loads no such "
      "Qwen2");
}

}  // namespace
}  // namespace qwen2

const Architecture kQwen2{
    qwen2::kClassNames, qwen2::kModelTypes, qwen2::kDefaults, qwen2::map_tensors, "qwen2",
    qwen2::describe};

}  // namespace kconv
