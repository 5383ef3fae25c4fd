// What Qwen3 and Qwen3-MoE share.
#pragma once

#include "convert/models/decoder.h"

namespace kconv {

void map_qwen3_attention(TensorMap& map, const LayerNames& names);
// All but the experts. `first_windowed_layer` counts only if the config turns the window on.
void describe_qwen3(const ModelConfig& config, std::optional<uint64_t> first_windowed_layer,
                    Model& model);

}  // namespace kconv
