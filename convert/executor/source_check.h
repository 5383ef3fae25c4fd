// What a job must know of its source before it gives up something that cannot be made again.
#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

// Says which of the download's files this job has to check. Parts share that work out, and leave
// what they do not get to the run that joins them.
void demand_downloads(const JobContext& job, const JobState& state);

// A source that kconv wrote has a manifest in place of a download's hashes. This refuses one whose
// tensors have changed since, or, if it is to be consumed, any of its bytes.
void check_own_source(const JobContext& job);

// Reads all that the rest of the job will, and writes nothing. It fails as that does, and as the
// job would for a damaged download or a bad value. Any zeros go into `state`.
void check_source(const JobContext& job, JobState& state);

}  // namespace kconv
