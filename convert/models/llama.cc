#include "convert/models/grouped_attention.h"

namespace kconv {
namespace llama {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"LlamaForCausalLM"};
constexpr std::array<std::string_view, 1> kModelTypes{"llama"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
  "rope_theta": 1e4})";

void map_tensors(TensorMap& map) {
  const bool has_biases = map.config().flag("attention_bias", false);
  map_decoder(map, [&](uint64_t, const LayerNames& names) {
    map_grouped_attention(map, names,
                          {.interleaves_halves = true,
                           .has_input_biases = has_biases,
                           .has_output_bias = has_biases});
    map_dense_layer(map, names);
  });
}

void describe(const ModelConfig& config, Model& model) {
  describe_decoder(config, model);
  describe_grouped_attention(config, model);
}

}  // namespace
}  // namespace llama

const Architecture kLlama{
    llama::kClassNames, llama::kModelTypes, llama::kDefaults, llama::map_tensors, "llama",
    llama::describe};

}  // namespace kconv
