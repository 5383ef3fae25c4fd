#pragma once

#include "tools/terminal/command.h"

namespace kconv {

using CommandFactory = std::unique_ptr<Command> (*)();
using Commands = std::vector<std::unique_ptr<Command>>;

struct Program {
  std::string_view name;
  std::string_view summary;
  std::span<const CommandFactory> factories;
  std::string (*describe_cuda)();

  // The first has no name: it is what the program takes without a subcommand, and may do nothing.
  Commands make_commands() const;
};

// Parses, runs the chosen command, and turns any failure into one line and an exit code.
int run_program(const Program& program, int argc, const char* const* argv);

// Those that the parser adds to the command's own: --help, and for the program as a whole --version
// and --describe.
std::vector<Argument> standard_arguments(const Command& command);

}  // namespace kconv
