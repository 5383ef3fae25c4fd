#pragma once

#include "convert/recipes/recipe.h"

namespace kconv {

// Like split_off_scales(), but only for the weights whose blocks these options leave as they are.
// The others keep their scale multiplied in, and are encoded like any other.
void split_off_kept_scales(Model& model, const TypeOptions& options, bool is_calibrated);

}  // namespace kconv
