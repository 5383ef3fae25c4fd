#pragma once

#include "convert/plan.h"

namespace kconv {

// Rules that give exactly these tensors their types. Layers that agree share one.
std::vector<std::string> rules_for(std::span<const Section* const> sections);

// Those of every tensor of a GGUF whose type can be chosen, for --tensor-type-file. There are no
// comments, which llama-quantize would refuse.
std::string recipe_text(const Plan& plan);

}  // namespace kconv
