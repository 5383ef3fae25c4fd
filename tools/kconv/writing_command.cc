#include "tools/kconv/writing_command.h"

#include "formats/io/path.h"
#include "quant/error.h"
#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"

namespace kconv {

void WritingCommand::add_source(std::string names, std::string& value, bool is_required) {
  add_path(std::move(names),
           "A checkpoint folder, safetensors file or index, or a cached repository's id", value,
           is_required);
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

ModelLocation WritingCommand::locate_source(const std::string& typed) const {
  return locate_model(system_files(), with_variant(system_files(), typed, variant_));
}

std::unique_ptr<Checkpoint> WritingCommand::open_checkpoint(const std::string& typed) const {
  const ModelLocation location = locate_source(typed);
  if (location.is_gguf) {
    fail_input(
        "{}: is a GGUF, which this command does not read; name the model's safetensors checkpoint",
        location.path);
  }
  return std::make_unique<Checkpoint>(system_files(), location.path);
}

std::string WritingCommand::output_folder(const std::string& typed) {
  return system_files().follow_links(typed);
}

std::string WritingCommand::output_file(const std::string& typed) {
  if (typed.ends_with('/') || file_name(typed) == ".") {
    fail_usage("{}: names a folder; name the file to write", typed);
  }
  return system_files().follow_links(typed);
}

std::vector<JobReport> WritingCommand::execute(std::span<const Plan> plans) const {
  if (plans.empty()) return {};
  for (const Plan& plan : plans) {
    for (const std::string& warning : plan.warnings) print_diagnostic("warning: " + warning);
  }
  ProgressDisplay display;
  JobOptions options = job_;
  options.supervision = display.supervision();
  try {
    return run_jobs(system_files(), plans, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInterrupted) throw;
    throw Error(error.kind(),
                plans.back().artifact + ": interrupted; run the same command to resume");
  }
}

void WritingCommand::report(std::span<const Plan> plans, std::span<const JobReport> reports,
                            const Postscript& postscript) const {
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  print_job_report(plans, reports,
                   {description().name, job_.is_dry_run, lists_tensors_, is_json_, elapsed.count()},
                   postscript);
}

int WritingCommand::write(const Plan& plan) const {
  report({&plan, 1}, execute({&plan, 1}));
  return 0;
}

}  // namespace kconv
