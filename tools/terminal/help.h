#pragma once

#include "tools/terminal/program.h"

namespace kconv {

// What --help prints for one of the program's commands, in lines of at most `columns` characters
// where words allow.
std::string help_text(const Program& program, const Commands& commands, const Command& command,
                      size_t columns);

}  // namespace kconv
