#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// Writes the rope.* keys for heads that rotate `dimensions` values, from either spelling of the
// config, and extends context_length. `scales_softmax` is DeepSeek's YaRN, which corrects the
// scores and not the rotation.
void describe_rope(const ModelConfig& config, uint64_t dimensions, bool scales_softmax,
                   Model& model);

}  // namespace kconv
