// The one executor. It fills any plan, and is where the guarantees of docs/architecture.md are
// kept.
#pragma once

#include <chrono>

#include "convert/executor/lanes.h"
#include "convert/plan.h"

namespace kconv {

// None of these changes the bytes written.
struct JobOptions {
  size_t threads = 0;  // 0 for every core
  uint64_t max_memory_bytes = kGiB;
  // Within that, for the lanes' buffers. One lane runs whatever this says.
  uint64_t max_buffer_bytes = UINT64_MAX;
  bool is_dry_run = false;
  bool force = false;
  std::string manifest;  // empty for the usual place
  // The most work that a crash can lose, besides the batches under way.
  std::chrono::milliseconds commit_interval{500};
  Supervision supervision;
};

struct SectionReport {
  bool is_written = true;
  uint64_t inexact_scales = 0;
  Distortion distortion;
};

// Sizes count the files that the plan selects.
struct JobReport {
  std::string manifest;
  uint64_t total_bytes = 0;
  uint64_t resumed_bytes = 0;  // done before this run
  // On the filesystem that has the least to spare.
  uint64_t needed_bytes = 0;
  uint64_t free_bytes = 0;
  uint64_t minimum_memory_bytes = 0;
  uint64_t inexact_scales = 0;
  double seconds = 0;                      // of writing
  bool was_finished = false;               // there was nothing to do
  std::vector<std::string> removed_files;  // of the artifact that this one replaces
  std::vector<SectionReport> sections;     // for each of the plan's, if it measures error
};

// A failure or a stop leaves a journal, from which the same call continues.
JobReport run_job(FileSystem& files, const Plan& plan, const JobOptions& options);
// One after another, but none begins until all have passed their checks. Space is counted for them
// together, and a manifest in a place of the user's choice is the last one's.
std::vector<JobReport> run_jobs(FileSystem& files, std::span<const Plan> plans,
                                const JobOptions& options);

}  // namespace kconv
