#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// On some GPUs llama.cpp rounds the inputs of NVFP4 matrices to 4 bits. This adds the keys that
// forbid that, unless the checkpoint was calibrated for it.
void describe_activations(const Checkpoint& checkpoint, Model& model);

}  // namespace kconv
