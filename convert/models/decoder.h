// What the Llama-like architectures have in common.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// The values of expert_gating_func.
inline constexpr uint32_t kSoftmaxGating = 1;
inline constexpr uint32_t kSigmoidGating = 2;

// For each layer, 1 if attention.sliding_window holds there. Absent if it holds in all.
inline constexpr std::string_view kWindowedLayersKey = "kconv.attention.windowed_layers";
// The context of a model whose context_length stops at a window that llama.cpp would ignore.
inline constexpr std::string_view kWholeContextKey = "kconv.context_length";

// One layer's source prefix and its GGUF prefix, each with its final dot.
struct LayerNames {
  std::string from;
  std::string to;
};

// Where a checkpoint keeps its decoder, which may be inside a wrapper.
struct DecoderPaths {
  static DecoderPaths of(const Weights& weights);

  std::string root;    // such as "model."
  std::string layers;  // what comes before a layer's number
  std::string head;
};

// Maps the embedding, the norms and the head, and calls `map_layer` for the rest of each layer.
void map_decoder(TensorMap& map, const std::function<void(uint64_t, const LayerNames&)>& map_layer);

// `from` is the prefix of gate_proj, up_proj and down_proj. `suffix` follows ffn_gate and the rest.
void map_feed_forward(TensorMap& map, const std::string& from, const std::string& to,
                      std::string_view suffix, uint64_t width);

// The same for the "mlp." of a layer without experts.
void map_dense_layer(TensorMap& map, const LayerNames& names);

// These two take source modules. Of a tied pair, a checkpoint may hold either or both.
void map_embedding(TensorMap& map, const std::string& head, const std::string& embedding,
                   const Shape& shape);
// A head that is tied to the embedding is left out, and loaders then use that. An embedding model
// need have none.
void map_head(TensorMap& map, const std::string& head, const std::string& embedding);

void drop_vision(TensorMap& map);

void describe_decoder(const ModelConfig& config, Model& model);

}  // namespace kconv
