#include "convert/stages/quantize.h"

#include "tools/kconv/commands.h"
#include "tools/kconv/writing_command.h"

namespace kconv {
namespace {

class Quantize final : public WritingCommand {
 public:
  Quantize()
      : WritingCommand({"quantize", "Convert a checkpoint to GGUF",
                        "quantize Kimi-K2-Thinking k2.gguf --type native"}) {
    add_source("SRC", source_);
    add_path("OUT", "The GGUF to write; splits are named after it", output_);
    add({"--type", "TYPE", mix_names() + " (default: native, which loses nothing)",
         [this](const std::string& text) { options_.mix = &mix_named(text); }});
    add_flag("--pure", "Use the type for every matrix, with no wider ones mixed in",
             options_.is_pure);
    add_size("--split-max-size", "The largest file (default: 48G)", options_.split_max_bytes);
    add_text("--name", "TEXT", "The model's name in the GGUF (default: its model_type)",
             options_.name);
    add_text("--pre-tokenizer", "NAME",
             "llama.cpp's name for the tokenizer's splitter (default: recognise it)",
             options_.pre_tokenizer);
    add_job_options();
  }

  int run() override {
    const std::unique_ptr<Checkpoint> source = open_checkpoint(source_);
    const Plan plan = plan_quantize(Weights(*source), output_file(output_), options_);
    return write(plan);
  }

 private:
  std::string source_;
  std::string output_;
  QuantizeOptions options_;
};

}  // namespace

std::unique_ptr<Command> quantize_command() { return std::make_unique<Quantize>(); }

}  // namespace kconv
