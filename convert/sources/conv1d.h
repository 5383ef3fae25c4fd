// The layers of GPT-2 and its relatives, whose weights are stored as [inputs, outputs].
#pragma once

#include <string>
#include <string_view>

#include "formats/json.h"

namespace kconv {

// Other models give these names to plain linear layers.
bool has_conv1d_name(std::string_view module);
bool uses_conv1d(const Json& config, std::string_view module);
// An input error if the module has such a name, and the model is not known to be of either kind.
bool is_packed_conv1d(const Json& config, std::string_view module, const std::string& origin);

}  // namespace kconv
