#pragma once

#include "tools/terminal/program.h"

namespace kconv {

// In roff, with the macros of man(7).
std::string manual_page(const Program& program, std::string_view version);

}  // namespace kconv
