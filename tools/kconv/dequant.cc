#include "convert/stages/dequant.h"

#include "formats/letter_case.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/writing_command.h"

namespace kconv {
namespace {

const Codec& float_type_named(std::string_view typed) {
  const std::string name = lower_case(typed);
  if (name == "bf16" || name == "bfloat16") return kBF16;
  if (name == "f16" || name == "fp16" || name == "float16") return kF16;
  if (name == "f32" || name == "fp32" || name == "float32") return kF32;
  fail_usage("\"{}\" is not a float type; choose bf16, f16 or f32", name);
}

class Dequant final : public WritingCommand {
 public:
  Dequant()
      : WritingCommand({"dequant", "Unpack a checkpoint to plain safetensors",
                        "dequant Kimi-K2-Thinking k2-bf16"}) {
    add_source("SRC", source_);
    add_path("OUT_DIR", "The folder to write", output_);
    add(offering(
        {"bf16", "f16", "f32"},
        {"--dtype", "TYPE",
         "bf16, f16 or f32, for plain tensors too (default: unpack to bf16, keep the rest)",
         [this](const std::string& text) { options_.dtype = &float_type_named(text); }}));
    add_size("--max-shard-size", "The largest shard (default: 5G)", options_.max_shard_bytes);
    add_variant_option();
    add_consume_option();
    add_job_options();
  }

  int run() override {
    if (output_.ends_with(".gguf")) {
      fail_usage(
          "{}: names a GGUF, but dequant writes safetensors; name a folder, or use \"kconv "
          "quantize --type BF16\"",
          output_);
    }
    set_output(output_folder(output_));
    const std::unique_ptr<Checkpoint> source = open_checkpoint(source_);
    const Plan plan = plan_dequant(Weights(*source), output_folder(output_), options_);
    return write(plan);
  }

 private:
  std::string source_;
  std::string output_;
  DequantOptions options_;
};

}  // namespace

std::unique_ptr<Command> dequant_command() { return std::make_unique<Dequant>(); }

}  // namespace kconv
