// In a GGUF, "X.scale" may hold a factor for each matrix of "X.weight". NVFP4 and F8_E4M3 need one.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// Gives each NVFP4 weight as its blocks and such a tensor, where llama.cpp would apply that.
void split_off_scales(Model& model);
// Multiplies each weight by its factors, and removes them.
void fold_in_scales(Model& model);

}  // namespace kconv
