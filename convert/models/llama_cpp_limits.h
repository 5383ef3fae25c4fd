// The sizes of model that llama.cpp aborts on.
#pragma once

#include <string>
#include <vector>

#include "convert/models/architecture.h"

namespace kconv {

// A cause for each limit that the model exceeds, in the form of Model::incompatibilities.
std::vector<std::string> exceeded_limits(const Model& model);

}  // namespace kconv
