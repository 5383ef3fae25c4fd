#pragma once

#include "convert/plan.h"

namespace kconv {

// Samples the sections that are to be encoded as TQ1_0 or TQ2_0. Gives a warning if their weights
// have more than one magnitude in a block, and otherwise nothing.
std::optional<std::string> ternary_warning(std::span<const Section> sections);

}  // namespace kconv
