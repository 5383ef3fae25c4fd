#pragma once

#include <string_view>

namespace kconv {

std::string_view this_version();

}  // namespace kconv
