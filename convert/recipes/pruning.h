#pragma once

#include <set>

#include "convert/models/architecture.h"

namespace kconv {

// Drops the layers, numbers the rest from 0, and makes the keys agree. Returns the earlier place of
// each tensor that stays. A layer that the model lacks is a usage error.
std::vector<size_t> prune_layers(Model& model, const std::set<uint64_t>& layers);

}  // namespace kconv
