// The links that lead from each home of a job to its manifest, so that a home alone can be told to
// be unfinished, and be verified.
#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

class HomeLinks {
 public:
  // Refuses a home that belongs to another artifact, unless the job may replace that. Changes
  // nothing. `job` must outlive this.
  HomeLinks(const JobContext& job, const JobState& state);

  // Call this once the journal is durable, and before any file changes.
  void write() const;

 private:
  const JobContext& job_;
  std::vector<std::string> wanted_;
};

}  // namespace kconv
