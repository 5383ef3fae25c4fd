#include "convert/models/decoder.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/models/pooling.h"
#include "convert/sources/tied_head.h"
#include "convert/text.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A wrapper holds the head, so its own setting counts besides its text_config's.
bool ties_head(const ModelConfig& config) {
  return config.flag("tie_word_embeddings", false) ||
         config.json()["tie_word_embeddings"].boolean().value_or(false);
}

std::string embedding_source(const TensorMap& map, const std::string& head,
                             const std::string& embedding) {
  const bool is_saved_as_head =
      ties_head(map.config()) && !map.has(embedding + ".weight") && map.has(head + ".weight");
  return is_saved_as_head ? head : embedding;
}

}  // namespace

DecoderPaths DecoderPaths::of(const Weights& weights) {
  const std::array<DecoderPaths, 6> known{{
      {"model.", "model.layers.", "lm_head"},
      {"", "layers.", "lm_head"},
      {"model.model.", "model.model.layers.", "model.lm_head"},  // saved within a trainer's module
      {"model.language_model.", "model.language_model.layers.", "lm_head"},
      {"language_model.model.", "language_model.model.layers.", "language_model.lm_head"},
      // transformers 5.17 saves Kimi K2.5 so, by undoing a renaming that is meant for its vision.
      {"language_model.model.", "language_model.model.blocks.", "language_model.lm_head"},
  }};
  for (DecoderPaths paths : known) {
    if (weights.find(paths.layers + "0.input_layernorm.weight") == nullptr) continue;
    if (weights.find(paths.head + ".weight") == nullptr &&
        weights.find("model.lm_head.weight") != nullptr) {
      paths.head = "model.lm_head";
    }
    return paths;
  }
  return known.front();
}

void map_decoder(TensorMap& map,
                 const std::function<void(uint64_t, const LayerNames&)>& map_layer) {
  const uint64_t hidden = map.config().size("hidden_size");
  const DecoderPaths paths = DecoderPaths::of(map.weights());
  map_embedding(map, paths.head, paths.root + "embed_tokens",
                {map.config().size("vocab_size"), hidden});
  for (uint64_t layer = 0; layer < map.config().size("num_hidden_layers"); ++layer) {
    const LayerNames names{fmt::format("{}{}.", paths.layers, layer),
                           fmt::format("blk.{}.", layer)};
    map.rename(names.from + "input_layernorm", names.to + "attn_norm", {hidden});
    map.rename(names.from + "post_attention_layernorm", names.to + "ffn_norm", {hidden});
    map_layer(layer, names);
  }
  map.rename(paths.root + "norm", "output_norm", {hidden});
  map_head(map, paths.head, paths.root + "embed_tokens");
  map.drop("RoPE frequencies, which are computed", [](std::string_view name) {
    const std::string_view last = name.substr(name.rfind('.') + 1);
    return contains(name, "rotary_emb.") &&
           has_word("inv_freq original_inv_freq cos_cached sin_cached", last);
  });
}

void map_feed_forward(TensorMap& map, const std::string& from, const std::string& to,
                      std::string_view suffix, uint64_t width) {
  const uint64_t hidden = map.config().size("hidden_size");
  // No other class that is supported with biases here reads the key.
  const bool has_biases =
      meant_architecture(map.config()) == &kLlama && map.config().flag("mlp_bias", false);
  for (const std::string_view role : {"gate", "up", "down"}) {
    const Shape shape = role == "down" ? Shape{hidden, width} : Shape{width, hidden};
    const std::string source = fmt::format("{}{}_proj", from, role);
    const std::string module = fmt::format("{}ffn_{}{}", to, role, suffix);
    map.rename(source, module, shape);
    if (has_biases) map.put(module + ".bias", map.take_optional_bias(source, shape[0]));
  }
}

void map_dense_layer(TensorMap& map, const LayerNames& names) {
  map_feed_forward(map, names.from + "mlp.", names.to, "", map.config().size("intermediate_size"));
}

void map_embedding(TensorMap& map, const std::string& head, const std::string& embedding,
                   const Shape& shape) {
  map.rename(embedding_source(map, head, embedding), "token_embd", shape);
}

void map_head(TensorMap& map, const std::string& head, const std::string& embedding) {
  const std::string name = head + ".weight";
  const TensorPtr table = map.take(embedding_source(map, head, embedding) + ".weight");
  bool is_tied = ties_head(map.config());
  if (!is_tied && !map.has(name)) {
    if (pools_states(map.weights().checkpoint())) return;
    if (find_architecture(map.config()) == nullptr) {
      fail_input(
          "{}: was saved from the class \"{}\", without the \"{}\" of a language model; use "
          "the checkpoint of the whole model or, for embeddings, add its modules.json",
          map.weights().checkpoint().folder(), class_name_of(map.config()), name);
    }
  }
  // transformers too keeps a head that differs, whatever the config says.
  if (is_tied && map.is_readable(name) && map.is_readable(embedding + ".weight")) {
    const Tensor& own = *map.weights().find(name)->tensor;
    is_tied = has_same_values(own, *table);
  }
  if (is_tied) {
    map.drop("a head that is tied to the embedding",
             [&](std::string_view other) { return other == name; });
  } else {
    map.rename(head, "output", table->shape());
  }
}

void drop_vision(TensorMap& map) {
  map.drop("vision", [](std::string_view name) {
    if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
    return name.starts_with("vision_tower.") || name.starts_with("mm_projector.");
  });
}

void describe_decoder(const ModelConfig& config, Model& model) {
  config.allow_any_of("hidden_act", {"silu", "swish"});
  model.set_count("block_count", config.size("num_hidden_layers"));
  model.set_count("context_length", config.size("max_position_embeddings"));
  model.set_count("embedding_length", config.size("hidden_size"));
  model.set_count("feed_forward_length", config.size("intermediate_size"));
  model.set_count("vocab_size", config.size("vocab_size"));
  model.set_count("attention.head_count", config.size("num_attention_heads"));
  model.set_real("attention.layer_norm_rms_epsilon", config.positive("rms_norm_eps"));
}

}  // namespace kconv
