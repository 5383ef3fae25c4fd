#include "convert/stages/split.h"

#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/gguf_arguments.h"
#include "tools/kconv/writing_command.h"

namespace kconv {
namespace {

// llama-gguf-split's, when it is given no limit.
constexpr uint64_t kUsualTensors = 128;

class Split final : public WritingCommand {
 public:
  Split()
      : WritingCommand({"split", "Cut a GGUF into splits",
                        "split k2.gguf parts/k2 --split-max-size 48G --no-tensor-first-split"}) {
    add_path("SRC", "A GGUF, or any of its splits", source_);
    add_path("OUT", "What the splits are named after", output_);
    add_all(splits_.declare("The most bytes of tensors in a split",
                            "The most tensors in a split (default: 128, if no size is given)"));
    add_flag("--split", "Does nothing; llama-gguf-split has it", has_split_flag_);
    add_flag("--merge", "Do as \"kconv merge\" does, like llama-gguf-split", merges_);
    add_all(keys_.declare());
    add_consume_option();
    add_job_options();
  }

  int run() override {
    if (merges_ && (has_split_flag_ || splits_.has_limit() || splits_.options.starts_empty)) {
      fail_usage("--merge: makes one file; leave out the flags for splitting");
    }
    if (!splits_.has_limit()) splits_.options.most_tensors = kUsualTensors;
    set_output(output_file(output_));
    const GgufModel source = read_gguf(source_files(), locate_gguf(source_files(), source_));
    const std::string output = output_file(output_);
    Plan plan = merges_ ? plan_merge(source, output, keys_.edits)
                        : plan_split(source, output, splits_.options, keys_.edits);
    plan.source.option_files = keys_.files;
    return write(plan);
  }

 private:
  std::string source_;
  std::string output_;
  SplitArguments splits_;
  KeyArguments keys_;
  bool has_split_flag_ = false;
  bool merges_ = false;
};

}  // namespace

std::unique_ptr<Command> split_command() { return std::make_unique<Split>(); }

}  // namespace kconv
