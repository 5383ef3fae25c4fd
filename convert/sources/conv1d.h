// The layers of GPT-2 and its relatives, whose weights are stored as [inputs, outputs].
#pragma once

#include <string_view>

#include "formats/json.h"

namespace kconv {

// Other models give these names to plain linear layers.
bool has_conv1d_name(std::string_view module);
bool uses_conv1d(const Json& config);

}  // namespace kconv
