#include "convert/models/decoder.h"

#include <fmt/core.h>

namespace kconv {

void map_decoder(TensorMap& map,
                 const std::function<void(uint64_t, const LayerNames&)>& map_layer) {
  const uint64_t hidden = map.config().size("hidden_size");
  const Shape embedding{map.config().size("vocab_size"), hidden};
  map.rename("model.embed_tokens", "token_embd", embedding);
  for (uint64_t layer = 0; layer < map.config().size("num_hidden_layers"); ++layer) {
    const LayerNames names{fmt::format("model.layers.{}.", layer), fmt::format("blk.{}.", layer)};
    map.rename(names.from + "input_layernorm", names.to + "attn_norm", {hidden});
    map.rename(names.from + "post_attention_layernorm", names.to + "ffn_norm", {hidden});
    map_layer(layer, names);
  }
  map.rename("model.norm", "output_norm", {hidden});
  map_head(map, false, embedding);
  map.drop("RoPE frequencies, which are computed",
           [](std::string_view name) { return name.ends_with("rotary_emb.inv_freq"); });
}

void map_feed_forward(TensorMap& map, const std::string& from, const std::string& to,
                      std::string_view suffix, uint64_t width) {
  const uint64_t hidden = map.config().size("hidden_size");
  for (const std::string_view role : {"gate", "up", "down"}) {
    const Shape shape = role == "down" ? Shape{hidden, width} : Shape{width, hidden};
    const std::string source = fmt::format("{}{}_proj", from, role);
    const std::string module = fmt::format("{}ffn_{}{}", to, role, suffix);
    map.rename(source, module, shape);
    if (map.config().flag("mlp_bias", false)) map.rename_bias(source, module, shape[0]);
  }
}

void map_head(TensorMap& map, bool tied_by_default, const Shape& shape) {
  if (map.config().flag("tie_word_embeddings", tied_by_default)) {
    map.drop("a head that is tied to the embedding",
             [](std::string_view name) { return name == "lm_head.weight"; });
  } else {
    map.rename("lm_head", "output", shape);
  }
}

void describe_decoder(const ModelConfig& config, Model& model) {
  config.allow_only("hidden_act", "silu");
  model.set_count("block_count", config.size("num_hidden_layers"));
  model.set_count("context_length", config.size("max_position_embeddings"));
  model.set_count("embedding_length", config.size("hidden_size"));
  model.set_count("feed_forward_length", config.size("intermediate_size"));
  model.set_count("vocab_size", config.size("vocab_size"));
  model.set_count("attention.head_count", config.size("num_attention_heads"));
  model.set_real("attention.layer_norm_rms_epsilon", config.positive("rms_norm_eps", 1e-6));
}

}  // namespace kconv
