#include <array>
#include <string_view>

#include "runtime/cuda/cuda_backend.h"
#include "tools/krun/commands.h"
#include "tools/terminal/program.h"

namespace {

// llama.cpp has options of several letters after one dash, which the parser takes for a single one.
void spell_out(std::span<const char*> words) {
  constexpr std::array<std::array<const char*, 2>, 3> kSpellings{
      {{"-ctk", "--cache-type-k"}, {"-ctv", "--cache-type-v"}, {"-ngl", "--n-gpu-layers"}}};
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string_view before = words[i - 1];
    if (before == "-p" || before == "--prompt" || before.starts_with("--system")) continue;
    for (const auto& [brief, full] : kSpellings) {
      if (std::string_view(words[i]) == brief) words[i] = full;
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  using namespace kconv;
  constexpr std::array kCommands{generate_command, serve_command,   perplexity_command,
                                 compare_command,  imatrix_command, bench_command,
                                 logits_command,   tokenize_command};
  std::vector<const char*> words(argv, argv + argc);
  spell_out(words);
  return run_program(
      {"krun",
       "Runs a checkpoint, a GGUF or an expert store. Without a subcommand, continues a prompt.",
       kCommands, describe_cuda},
      argc, words.data());
}
