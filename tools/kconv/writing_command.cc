#include "tools/kconv/writing_command.h"

#include "formats/io/path.h"
#include "formats/model_location.h"
#include "quant/error.h"
#include "tools/kconv/job_report.h"
#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/units.h"

namespace kconv {

WritingCommand::WritingCommand(Description description, std::string output_name,
                               std::string output_help)
    : Command(description) {
  add_path("SRC", "A checkpoint folder, safetensors file or index, or a cached repository's id",
           source_);
  add_path(std::move(output_name), std::move(output_help), output_);
}

void WritingCommand::add_size(std::string name, std::string help, uint64_t& value) {
  add({std::move(name), "SIZE", std::move(help),
       [&value](const std::string& text) { value = parse_size(text); }});
}

void WritingCommand::add_job_options() {
  add_threads("--threads", job_.threads);
  add_size("--max-memory", "The most resident memory to use (default: 1GiB)",
           job_.max_memory_bytes);
  add_flag("--dry-run", "Show types, sizes and free space, and write nothing", job_.is_dry_run);
  add_flag("--tensors", "List every tensor of the output", lists_tensors_);
  add_flag("--force", "Replace existing output", job_.force);
  add_text("--manifest", "PATH", "Where the manifest goes (default: the output's name with .kconv)",
           job_.manifest);
  add_flag("--json", "Print one JSON document", is_json_);
}

JobReport WritingCommand::execute(const Plan& plan) {
  ProgressDisplay display;
  JobOptions options = job_;
  options.supervision = display.supervision();
  try {
    return run_job(system_files(), plan, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInterrupted) throw;
    throw Error(error.kind(), plan.artifact + ": interrupted; run the same command to resume");
  }
}

int WritingCommand::run() {
  const auto start = std::chrono::steady_clock::now();
  const ModelLocation location = locate_model(system_files(), source_);
  if (location.is_gguf) {
    fail_input(
        "{}: is a GGUF, which cannot be converted further; name the model's safetensors checkpoint",
        location.path);
  }
  const Checkpoint checkpoint(system_files(), location.path);
  // Under two names, one output would have two journals and two locks.
  const std::string output = system_files().follow_links(output_);
  const Plan planned = plan(Weights(checkpoint), output);
  if (!planned.is_folder && (output_.ends_with('/') || file_name(output_) == ".")) {
    fail_usage("{}: names a folder; name the file to write", output_);
  }
  const JobReport report = execute(planned);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  print_job_report(planned, report, {job_.is_dry_run, lists_tensors_, is_json_, elapsed.count()});
  return 0;
}

}  // namespace kconv
