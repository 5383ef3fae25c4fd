// The one executor. It fills any plan, and is where the guarantees of docs/architecture.md are
// kept.
#pragma once

#include <chrono>

#include "convert/lanes.h"
#include "convert/plan.h"
#include "formats/journal.h"

namespace kconv {

struct Consumption;

// None of these changes the bytes written.
struct JobOptions {
  size_t threads = 0;  // 0 for every core
  uint64_t max_memory_bytes = kGiB;
  // Within that, for the lanes' buffers. One lane runs whatever this says.
  uint64_t max_buffer_bytes = UINT64_MAX;
  bool is_dry_run = false;
  bool force = false;
  std::string manifest;  // empty for the usual place
  // Fills only this share of the files, and leaves them for a run without it to publish.
  std::optional<Part> part;
  // Deletes the source as it is used. It must be of the job's one plan.
  const Consumption* consumption = nullptr;
  // Called once the quick checks have passed, and before anything is changed. May be null.
  std::function<void()> on_start;
  // Called once with each of the reports' warnings, as soon as it is known. May be null.
  std::function<void(const std::string&)> on_warning;
  // The most work that a crash can lose, besides the batches under way. 0 commits every batch.
  std::chrono::milliseconds commit_interval{500};
  size_t most_batch_pieces = SIZE_MAX;
  Supervision supervision;
};

struct SectionReport {
  bool is_written = true;
  uint64_t inexact_scales = 0;
  Distortion distortion;
};

// Sizes count the files that the plan selects, or a part's share of them.
struct JobReport {
  std::string manifest;
  uint64_t file_count = 0;
  uint64_t total_bytes = 0;
  uint64_t resumed_bytes = 0;  // done before this run
  uint64_t reused_bytes = 0;   // copied from an older output
  // On the filesystem that has the least to spare.
  uint64_t needed_bytes = 0;
  uint64_t free_bytes = 0;
  uint64_t minimum_memory_bytes = 0;
  uint64_t inexact_scales = 0;
  double seconds = 0;                       // of writing
  bool was_finished = false;                // there was nothing to do
  std::vector<std::string> removed_files;   // of the artifact that this one replaces
  std::vector<std::string> deleted_shards;  // by this run
  std::vector<std::string> warnings;        // about the source
  std::vector<SectionReport> sections;      // for each of the plan's, if it measures error
};

// A failure or a stop leaves a journal, from which the same call continues.
JobReport run_job(FileSystem& files, const Plan& plan, const JobOptions& options);
// The plans have one source. They run one after another, but none begins until all have passed
// their checks. Space is counted for them together, and a manifest in a place of the user's choice
// is the last one's.
std::vector<JobReport> run_jobs(FileSystem& files, std::span<const Plan> plans,
                                const JobOptions& options);

}  // namespace kconv
