#pragma once

#include "convert/executor/job.h"

namespace kconv {

struct ReportStyle {
  bool is_dry_run;
  bool lists_tensors;
  bool is_json;
  double seconds;
};

// What a writing command says when it ends well.
void print_job_report(const Plan& plan, const JobReport& report, const ReportStyle& style);

}  // namespace kconv
