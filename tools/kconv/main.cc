#include <array>

#include "tools/kconv/commands.h"
#include "tools/terminal/program.h"

int main(int argc, char** argv) {
  using namespace kconv;
  constexpr std::array kCommands{inspect_command, dequant_command, quantize_command,
                                 split_command,   merge_command,   edit_command,
                                 extract_command, spine_command,   verify_command};
  return run_program(
      {"kconv", "Converts model checkpoints in one pass and fixed memory, and verifies the result.",
       kCommands, [] { return std::string("only krun uses it"); }},
      argc, argv);
}
