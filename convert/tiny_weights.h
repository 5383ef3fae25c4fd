// Most types have F16 scales, which cannot follow weights that are all very small.
#pragma once

#include "convert/plan.h"

namespace kconv {

// Adds a warning if a sample shows such a matrix among those that are to be encoded.
void warn_of_tiny_weights(Plan& plan, std::string_view remedy = "choose BF16 for it");

}  // namespace kconv
