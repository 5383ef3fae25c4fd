// Scripts that teach a shell a program's commands, flags and their values.
#pragma once

#include "tools/terminal/program.h"

namespace kconv {

std::string bash_completions(const Program& program);
std::string zsh_completions(const Program& program);
std::string fish_completions(const Program& program);

}  // namespace kconv
