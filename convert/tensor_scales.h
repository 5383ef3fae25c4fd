// In a GGUF, "X.scale" may hold a factor for each matrix of "X.weight". NVFP4 and F8_E4M3 need one.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// Gives each such weight as its blocks and such a tensor, where llama.cpp would apply that.
// `as_in_0_1` keeps to the fewer places that version 0.1.0 knew of.
void split_off_scales(Model& model, bool as_in_0_1);
// Whether llama.cpp applies such a tensor to the module of that name.
bool applies_scale(const Model& model, const std::string& module);
// Multiplies each weight by its factors, and removes them.
void fold_in_scales(Model& model);

}  // namespace kconv
