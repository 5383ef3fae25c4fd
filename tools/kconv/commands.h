#pragma once

#include "tools/terminal/command.h"

namespace kconv {

std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> dequant_command();
std::unique_ptr<Command> quantize_command();
std::unique_ptr<Command> split_command();
std::unique_ptr<Command> merge_command();
std::unique_ptr<Command> edit_command();
std::unique_ptr<Command> extract_command();
std::unique_ptr<Command> spine_command();
std::unique_ptr<Command> verify_command();

}  // namespace kconv
