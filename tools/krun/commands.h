#pragma once

#include "tools/terminal/command.h"

namespace kconv {

std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> compare_command();
std::unique_ptr<Command> generate_command();
std::unique_ptr<Command> imatrix_command();
std::unique_ptr<Command> logits_command();
std::unique_ptr<Command> perplexity_command();
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> tokenize_command();

}  // namespace kconv
