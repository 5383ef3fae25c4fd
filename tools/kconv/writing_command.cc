#include "tools/kconv/writing_command.h"

#include "convert/layout.h"
#include "convert/text.h"
#include "convert/version.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "tools/kconv/consumption_report.h"
#include "tools/kconv/part_argument.h"
#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"

namespace kconv {

int WritingCommand::start() {
  planning_guard_.emplace(job_.max_memory_bytes,
                          "raise it (under a high one, --dry-run names the least that is needed)");
  try {
    return run();
  } catch (const Error& error) {
    // This version may refuse a source that an earlier one has begun to delete.
    if (!planning_guard_ || error.kind() != ErrorKind::kInput || !consumer_ ||
        consumer_->version == this_version() ||
        contains(error.what(), "kconv " + consumer_->version)) {
      throw;
    }
    fail_input("{}, or finish the job with kconv {}, which began it", error.what(),
               consumer_->version);
  }
}

void WritingCommand::add_source(std::string names, std::string& value, bool is_required) {
  add_path(std::move(names),
           "A checkpoint folder, safetensors file or index, or a cached repository's id", value,
           is_required);
}

void WritingCommand::add_consume_option() {
  add_flag("--consume-source",
           "Delete each source shard once what is made from it is synced and checked", consumes_);
}

void WritingCommand::add_job_options() {
  add_threads("-t,--threads", job_.threads);
  add_size("--max-memory", "The most resident memory to use (default: 1GiB)",
           job_.max_memory_bytes);
  add_flag("--dry-run", "Show types, sizes and free space, and write nothing", job_.is_dry_run);
  add_flag("--tensors", "List every tensor of the output", lists_tensors_);
  add_flag("--force", "Replace existing output", job_.force);
  add({"--manifest", "PATH", "Where the manifest goes (default: the output's name with .kconv)",
       [this](const std::string& text) { job_.manifest = without_detour(text); }});
  add({"--part", "K/N",
       "Fill one share of the files, or with auto this Slurm or MPI rank's; a last run without it "
       "joins them",
       [this](const std::string& text) { job_.part = parse_part(text); }});
  add_flag("--json", "Print one JSON document", is_json_);
}

void WritingCommand::set_output(const std::string& artifact) {
  const std::string folder = remains_folder_for(system_files(), artifact, job_.manifest);
  consumer_ = read_consumer(system_files(), folder);
  if (consumes_ || consumer_) {
    consumable_ = std::make_unique<ConsumableFiles>(system_files(), folder);
  }
}

ModelLocation WritingCommand::locate_source(const std::string& typed) const {
  return locate_model(source_files(), with_variant(source_files(), typed, variant_));
}

std::unique_ptr<Checkpoint> WritingCommand::open_checkpoint(const std::string& typed) const {
  const ModelLocation location = locate_source(typed);
  if (location.is_gguf) {
    fail_input(
        "{}: is a GGUF, which this command does not read; name the model's safetensors checkpoint",
        location.path);
  }
  return std::make_unique<Checkpoint>(source_files(), location.path);
}

std::string WritingCommand::output_folder(const std::string& typed) {
  return system_files().follow_links(typed);
}

std::string WritingCommand::output_file(const std::string& typed) {
  if (typed.ends_with('/') || file_name(typed) == ".") {
    fail_usage("{}: names a folder; name the file to write", typed);
  }
  if (typed.ends_with(".safetensors")) {
    fail_usage(
        "{}: names safetensors, but a GGUF would be written; end it in .gguf, or use \"kconv "
        "dequant\"",
        typed);
  }
  return system_files().follow_links(typed);
}

std::vector<JobReport> WritingCommand::execute(std::span<const Plan> plans) {
  if (plans.empty()) return {};
  if (plans.size() == 1) begun_ = plan_as_begun(system_files(), plans.back(), job_.manifest);
  plans = as_executed(plans);
  for (const Plan& plan : plans) {
    for (const std::string& warning : plan.warnings) print_diagnostic("warning: " + warning);
  }
  JobOptions options = job_;
  if (consumes_) {
    options.consumption =
        &consumption_.emplace(system_files(), *consumable_, plans.back(), job_.manifest);
    options.on_start = [&] {
      for (const std::string& line : announce(*options.consumption, job_.is_dry_run)) {
        print_diagnostic(line);
      }
      if (job_.on_start) job_.on_start();
    };
  }
  planning_guard_.reset();
  ProgressDisplay display;
  options.supervision = display.supervision();
  options.on_warning = [&](const std::string& warning) {
    display.clear();
    print_diagnostic("warning: " + warning);
  };
  try {
    return run_jobs(system_files(), plans, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInterrupted) throw;
    throw Error(error.kind(),
                plans.back().artifact + ": interrupted; run the same command to resume");
  }
}

void WritingCommand::report(std::span<const Plan> plans, std::span<const JobReport> reports,
                            Postscript postscript) const {
  if (consumption_) {
    postscript.members.emplace_back([&consumption = *consumption_](JsonWriter& document) {
      add_consumption(document, consumption);
    });
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  print_job_report(
      as_executed(plans), reports,
      {description().name, job_.is_dry_run, lists_tensors_, is_json_, elapsed.count(), job_.part},
      postscript);
}

int WritingCommand::write(const Plan& plan) {
  report({&plan, 1}, execute({&plan, 1}));
  return 0;
}

}  // namespace kconv
