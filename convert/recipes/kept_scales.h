#pragma once

#include <set>

#include "convert/recipes/recipe.h"

namespace kconv {

// Like split_off_scales(), but only for the weights whose blocks these options leave as they are.
// The others keep their scale multiplied in, and are encoded like any other.
void split_off_kept_scales(Model& model, const TypeOptions& options,
                           const std::set<uint64_t>& pruned_layers, bool is_calibrated);

}  // namespace kconv
