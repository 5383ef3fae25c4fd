#pragma once

#include <optional>
#include <vector>

#include "convert/executor/budget.h"
#include "convert/executor/download_check.h"
#include "convert/executor/job.h"
#include "convert/executor/output_paths.h"
#include "convert/source_findings.h"
#include "formats/journal.h"

namespace kconv {

// What every step of a job refers to.
struct JobContext {
  FileSystem& files;
  const Plan& plan;
  const JobOptions& options;
  const OutputPaths& paths;
  DownloadCheck& downloads;
  Hash identity;
  Budget budget;
  std::vector<bool> share;  // the files that this process fills
  bool is_only_copy;        // some of the source has been deleted
};

enum class FileState : uint8_t {
  kUnstarted,
  kStarted,    // its temporary exists, at full size
  kPublished,  // it has its final name
  kRecalled,   // the same, but some of its pieces are to be made again
};

// How far a job has come. Pieces and files are numbered as in the plan.
struct JobState {
  std::vector<std::optional<PieceDigest>> digests;  // of the pieces that are durable
  std::vector<FileState> files;
  // Of published files. While it and the size are unchanged, a file is taken to be as written.
  std::vector<uint64_t> modified_ns;
  // Files of an earlier artifact that this one has no use for.
  std::vector<std::string> stale_files;
  SourceFindings findings;
  std::vector<std::string> warnings;
  bool keeps_source = false;  // although the job was to consume it
  bool may_replace = false;
  // Old files are in the way. Unless the plan works in place, none of the new ones is published
  // until all are whole.
  bool replaces = false;
  bool follows_replacement = false;  // as in the manifest
  // The manifest already says all of this, and there is nothing to do.
  bool is_finished = false;

  bool is_filled(const PlannedFile& file) const {
    for (uint32_t piece = file.first_piece; piece < file.end_piece; ++piece) {
      if (!digests[piece]) return false;
    }
    return true;
  }
};

std::vector<SourceStamp> source_stamps(const Plan& plan);
// Of a checkpoint's config, and of any adapter's, which scales the merged weights.
Hash config_hash(const PlanSource& source);
uint64_t share_bytes(const JobContext& job);
// How much of that is durable.
uint64_t finished_bytes(const JobContext& job, const JobState& state);

}  // namespace kconv
