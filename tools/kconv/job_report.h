#pragma once

#include "convert/executor/job.h"
#include "formats/json_writer.h"

namespace kconv {

struct ReportStyle {
  std::string_view command;
  bool is_dry_run;
  bool lists_tensors;
  bool is_json;
  double seconds;
  std::optional<Part> part;
};

// What one command has to say besides.
struct Postscript {
  std::string text;
  std::vector<std::function<void(JsonWriter&)>> members;
  std::vector<std::string> notes;
};

// What a writing command says when it ends well. Its main artifact is the last plan's.
void print_job_report(std::span<const Plan> plans, std::span<const JobReport> reports,
                      const ReportStyle& style, const Postscript& postscript);

}  // namespace kconv
