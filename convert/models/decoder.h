// What the Llama-like architectures have in common.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// The value of expert_gating_func.
inline constexpr uint32_t kSigmoidGating = 2;

// One layer's source prefix and its GGUF prefix, each with its final dot.
struct LayerNames {
  std::string from;
  std::string to;
};

// Maps the embedding, the norms and the head, and calls `map_layer` for the rest of each layer.
void map_decoder(TensorMap& map, const std::function<void(uint64_t, const LayerNames&)>& map_layer);

// `from` is the prefix of gate_proj, up_proj and down_proj. `suffix` follows ffn_gate and the rest.
void map_feed_forward(TensorMap& map, const std::string& from, const std::string& to,
                      std::string_view suffix, uint64_t width);

// A tied head is left out, and loaders then use the embedding.
void map_head(TensorMap& map, bool tied_by_default, const Shape& shape);

void describe_decoder(const ModelConfig& config, Model& model);

}  // namespace kconv
