// Llama with a sliding window.
#include "convert/models/grouped_attention.h"

namespace kconv {
namespace mistral {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"MistralForCausalLM"};
constexpr std::array<std::string_view, 1> kModelTypes{"mistral"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
  "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096})";

void map_tensors(TensorMap& map) {
  map_decoder(map, [&](uint64_t, const LayerNames& names) {
    map_grouped_attention(map, names, {.interleaves_halves = true});
    map_dense_layer(map, names);
  });
}

void describe(const ModelConfig& config, Model& model) {
  describe_decoder(config, model);
  describe_grouped_attention(config, model);
  describe_window(config, 0, model);
}

}  // namespace
}  // namespace mistral

const Architecture kMistral{
    mistral::kClassNames, mistral::kModelTypes, mistral::kDefaults, mistral::map_tensors, "llama",
    mistral::describe};

}  // namespace kconv
