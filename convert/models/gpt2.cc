#include <fmt/format.h>

#include <cmath>

#include "convert/graph/coded.h"
#include "convert/graph/rescaled_rows.h"
#include "convert/graph/transforms.h"
#include "convert/models/decoder.h"

namespace kconv {
namespace gpt2 {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"GPT2LMHeadModel"};
constexpr std::array<std::string_view, 1> kModelTypes{"gpt2"};
constexpr std::string_view kDefaults = R"({
  "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
  "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
  "attribute_map": {"n_embd": "hidden_size", "n_positions": "max_position_embeddings",
                    "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}})";

uint64_t feed_forward_width(const ModelConfig& config) {
  return config.size("n_inner", 4 * config.size("n_embd"));
}

// Engines divide the scores by the root of a head's size. Any other scale goes into the queries.
void scale_queries(const ModelConfig& config, uint64_t layer, TensorPtr& weight, TensorPtr& bias) {
  const uint64_t hidden = config.size("n_embd");
  float factor = 1;
  if (!config.flag("scale_attn_weights", true)) {
    factor = std::sqrt(static_cast<float>(hidden) / static_cast<float>(config.size("n_head")));
  }
  if (config.flag("scale_attn_by_inverse_layer_idx", false)) {
    factor /= static_cast<float>(layer + 1);
  }
  if (factor == 1) return;
  weight = rescale_rows(weight, {factor, 1, 1});
  bias = as_row(rescale_rows(as_column(bias), {factor, 1, 1}));
}

void map_tensors(TensorMap& map) {
  const ModelConfig& config = map.config();
  const uint64_t hidden = config.size("n_embd");
  const uint64_t width = feed_forward_width(config);
  const std::string outer = map.has("transformer.transformer.ln_f.weight") ? "transformer." : "";
  const std::string root = map.has(outer + "transformer.ln_f.weight") ? outer + "transformer." : "";
  const auto norm = [&](const std::string& from, const std::string& to) {
    map.rename(from, to, {hidden});
    map.rename_bias(from, to, hidden);
  };
  // These are stored as [inputs, outputs].
  const auto conv1d = [&](const std::string& from, const std::string& to, const Shape& shape) {
    map.put(to + ".weight", transpose_weight(map.take(from + ".weight", shape)));
    map.rename_bias(from, to, shape[1]);
  };

  map_embedding(map, outer + "lm_head", root + "wte", {config.size("vocab_size"), hidden});
  map.rename(root + "wpe", "position_embd", {config.size("n_positions"), hidden});
  for (uint64_t layer = 0; layer < config.size("n_layer"); ++layer) {
    const std::string from = fmt::format("{}h.{}.", root, layer);
    const std::string to = fmt::format("blk.{}.", layer);
    norm(from + "ln_1", to + "attn_norm");
    TensorPtr weight =
        transpose_weight(map.take(from + "attn.c_attn.weight", {hidden, 3 * hidden}));
    TensorPtr bias = map.take(from + "attn.c_attn.bias", {3 * hidden});
    scale_queries(config, layer, weight, bias);
    map.put(to + "attn_qkv.weight", weight);
    map.put(to + "attn_qkv.bias", bias);
    conv1d(from + "attn.c_proj", to + "attn_output", {hidden, hidden});
    norm(from + "ln_2", to + "ffn_norm");
    conv1d(from + "mlp.c_fc", to + "ffn_up", {hidden, width});
    conv1d(from + "mlp.c_proj", to + "ffn_down", {width, hidden});
  }
  norm(root + "ln_f", "output_norm");
  map_head(map, outer + "lm_head", root + "wte");
  map.drop("a head for multiple choice",
           [](std::string_view name) { return name.starts_with("multiple_choice_head."); });
  map.drop("attention masks, which are computed", [](std::string_view name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
  });
}

void describe(const ModelConfig& config, Model& model) {
  // All are the GELU that is approximated by tanh.
  config.allow_any_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh",
                                              "gelu_fast", "gelu_accurate"});
  if (config.is_null("scale_attn_weights")) config.allow_only("scale_attn_weights", "true");
  const uint64_t heads = config.size("n_head");
  if (config.size("n_embd") % heads != 0) config.refuse("n_head", "a divisor of n_embd");
  model.set_count("block_count", config.size("n_layer"));
  model.set_count("context_length", config.size("n_positions"));
  model.set_count("embedding_length", config.size("n_embd"));
  model.set_count("feed_forward_length", feed_forward_width(config));
  model.set_count("attention.head_count", heads);
  model.set_real("attention.layer_norm_epsilon", config.positive("layer_norm_epsilon"));
}

}  // namespace
}  // namespace gpt2

const Architecture kGpt2{
    gpt2::kClassNames, gpt2::kModelTypes, gpt2::kDefaults, gpt2::map_tensors, "gpt2",
    gpt2::describe};

}  // namespace kconv
