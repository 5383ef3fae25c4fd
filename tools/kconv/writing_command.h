#pragma once

#include "convert/consumption.h"
#include "formats/model_location.h"
#include "tools/kconv/job_report.h"
#include "tools/terminal/command.h"
#include "tools/terminal/memory_guard.h"

namespace kconv {

// A command that plans and then fills. Subclasses add only their own options and their stages.
class WritingCommand : public Command {
 public:
  int start() final;

 protected:
  using Command::Command;

  void add_source(std::string names, std::string& value, bool is_required = true);
  void add_variant_option() { add_variant(variant_); }
  void add_consume_option();
  // Call this last, so that help lists the command's own options first.
  void add_job_options();

  // Call this before the source is opened, if --consume-source may have deleted some of it.
  void set_output(const std::string& artifact);
  FileSystem& source_files() const { return consumable_ ? *consumable_ : system_files(); }
  bool consumes() const { return consumes_; }
  // With any --variant.
  ModelLocation locate_source(const std::string& typed) const;
  // `typed` is anything that locate_model() takes, but a GGUF.
  std::unique_ptr<Checkpoint> open_checkpoint(const std::string& typed) const;
  // Under two names, one output would have two journals and two locks.
  static std::string output_folder(const std::string& typed);
  static std::string output_file(const std::string& typed);

  std::vector<JobReport> execute(std::span<const Plan> plans);
  // What that filled: these, unless a job had to be finished as it was begun.
  std::span<const Plan> as_executed(std::span<const Plan> plans) const {
    return begun_ ? std::span(&*begun_, 1) : plans;
  }
  void report(std::span<const Plan> plans, std::span<const JobReport> reports,
              Postscript postscript = {}) const;
  // Both, and the exit code.
  int write(const Plan& plan);

  JobOptions& job() { return job_; }
  const JobOptions& job() const { return job_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  JobOptions job_;
  std::string variant_;
  bool consumes_ = false;
  std::optional<MemoryGuard> planning_guard_;
  std::optional<ConsumerRecord> consumer_;
  std::unique_ptr<ConsumableFiles> consumable_;
  std::optional<Plan> begun_;
  std::optional<Consumption> consumption_;
  bool lists_tensors_ = false;
  bool is_json_ = false;
};

}  // namespace kconv
