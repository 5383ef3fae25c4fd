#include "convert/stages/quantize.h"

#include "tools/kconv/commands.h"
#include "tools/kconv/writing_command.h"

namespace kconv {
namespace {

class Quantize final : public WritingCommand {
 public:
  Quantize()
      : WritingCommand({"quantize", "Convert a checkpoint to GGUF",
                        "quantize Kimi-K2-Thinking k2.gguf --type native"},
                       "OUT", "The GGUF to write; splits are named after it") {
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

 private:
  Plan plan(const Weights& weights, const std::string& output) const override {
    return plan_quantize(weights, output, options_);
  }

  QuantizeOptions options_;
};

}  // namespace

std::unique_ptr<Command> quantize_command() { return std::make_unique<Quantize>(); }

}  // namespace kconv
