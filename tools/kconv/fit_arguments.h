// The arguments of "kconv quantize" that choose types for a size or by role, and show the result.
#pragma once

#include "convert/executor/job.h"
#include "convert/stages/quantize.h"
#include "tools/terminal/command.h"

namespace kconv {

class FitArguments {
 public:
  // They refer to this object and to `options`.
  std::vector<Argument> declare(QuantizeOptions& options);
  // Refuses what contradicts them. `has_type` if the user named a mix.
  void settle(QuantizeOptions& options, bool has_type, bool consumes) const;

  // These refuse a recipe or a report that could not be written or would replace something else:
  // the first before planning, which may take minutes, and the second before the job.
  void check_paths(const JobOptions& job) const;
  void check_against(const Plan& plan, const JobOptions& job) const;
  // For a recipe that was chosen from the weights: it outlasts a job that fails, and a dry run.
  void check_source(const Plan& plan, const JobOptions& job) const;
  void write_recipe(const Plan& plan) const;
  void write_report(const Plan& plan, const JobReport& report) const;

 private:
  std::string recipe_path_;
  std::string report_path_;
};

}  // namespace kconv
