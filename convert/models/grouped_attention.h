// Attention in which runs of query heads share a key head, as Llama, Mistral and Qwen have it.
#pragma once

#include "convert/models/decoder.h"

namespace kconv {

struct AttentionStyle {
  // transformers rotates element i of a head with element i + size / 2. GGUF's "llama" rotates
  // neighbours, so there the rows of the queries and keys are reordered.
  bool interleaves_halves = false;
  bool has_input_biases = false;
  bool has_output_bias = false;
  bool normalizes_heads = false;  // those of the queries and keys
};

void map_grouped_attention(TensorMap& map, const LayerNames& names, const AttentionStyle& style);

// With the rotation.
void describe_grouped_attention(const ModelConfig& config, Model& model);

// Writes any sliding_window. It holds for the layers that layer_types names or, without that list,
// from `first_layer` on. Without `first_layer` it holds for all, as in the classes with experts.
void describe_window(const ModelConfig& config, std::optional<uint64_t> first_layer, Model& model);

}  // namespace kconv
