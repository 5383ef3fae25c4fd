#include "convert/stages/split.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/gguf_arguments.h"
#include "tools/kconv/writing_command.h"

namespace kconv {
namespace {

class Merge final : public WritingCommand {
 public:
  Merge()
      : WritingCommand({"merge", "Join a GGUF's splits into one file",
                        "merge parts/k2-00001-of-00013.gguf k2.gguf"}) {
    add_path("SRC", "Any of the splits", source_);
    add_path("OUT", "The GGUF to write", output_);
    add({"--merge", "", "Does nothing; llama-gguf-split has it", [](const std::string&) {}});
    add_all(keys_.declare());
    add_consume_option();
    add_job_options();
  }

  int run() override {
    set_output(output_file(output_));
    const GgufModel source = read_gguf(source_files(), locate_gguf(source_files(), source_));
    Plan plan = plan_merge(source, output_file(output_), keys_.edits);
    plan.source.option_files = keys_.files;
    return write(plan);
  }

 private:
  std::string source_;
  std::string output_;
  KeyArguments keys_;
};

}  // namespace

std::unique_ptr<Command> merge_command() { return std::make_unique<Merge>(); }

}  // namespace kconv
