#include "convert/first_split.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/gguf_arguments.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

class Edit final : public Command {
 public:
  Edit()
      : Command({"edit", "Change the keys or chat template in a first split that has no tensors",
                 "edit k2.gguf --chat-template-file fixed.jinja"}) {
    add_path("MODEL", "Any of a GGUF's splits, or the name that they were written under", model_);
    add_all(keys_.declare());
    add_flag("--dry-run", "Check the changes, and write nothing", options_.is_dry_run);
    add_text("--manifest", "PATH", "The manifest to keep right (default: the model's own, if any)",
             options_.manifest);
    add_flag("--json", "Print one JSON document", is_json_);
  }

  int run() override {
    if (keys_.edits.is_empty()) {
      fail_usage("{}: no change is given; add --override-kv, --remove-kv or --chat-template-file",
                 model_);
    }
    options_.edits = keys_.edits;
    const EditReport report =
        edit_first_split(system_files(), locate_gguf(system_files(), model_), options_);
    for (const std::string& warning : report.warnings) print_diagnostic("warning: " + warning);
    is_json_ ? print_json(report) : print_text(report);
    return 0;
  }

 private:
  void print_json(const EditReport& report) const {
    JsonWriter document = begin_document("edit");
    document.member("path", report.path).member("bytes", report.size_bytes);
    if (!report.manifest.empty()) document.member("manifest", report.manifest);
    document.member("untouched_splits", report.untouched_splits);
    document.member("dry_run", options_.is_dry_run).member("already_finished", report.was_finished);
    print_document(document.member("warnings", report.warnings));
  }

  void print_text(const EditReport& report) const {
    if (report.was_finished) {
      print_result(fmt::format("{} has these keys already\n", printable(report.path)));
      return;
    }
    print_result(fmt::format("{} {} ({}){}, leaving {} untouched\n",
                             options_.is_dry_run ? "would replace" : "replaced",
                             printable(report.path), format_size(report.size_bytes),
                             report.manifest.empty() ? "" : " and its manifest",
                             format_plural(report.untouched_splits, "other split")));
  }

  std::string model_;
  KeyArguments keys_;
  EditOptions options_;
  bool is_json_ = false;
};

}  // namespace

std::unique_ptr<Command> edit_command() { return std::make_unique<Edit>(); }

}  // namespace kconv
