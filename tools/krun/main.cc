#include <array>

#include "tools/krun/commands.h"

int main(int argc, char** argv) {
  using namespace kconv;
  constexpr std::array kCommands{generate_command, serve_command,   perplexity_command,
                                 compare_command,  imatrix_command, bench_command,
                                 logits_command,   tokenize_command};
  return run_program(
      "krun",
      "Runs a checkpoint, a GGUF or an expert store. Without a subcommand, continues a prompt.",
      kCommands, argc, argv);
}
