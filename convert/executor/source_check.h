// What a job must know of its source before it gives up something that cannot be made again.
#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

// Says which of the download's files this job has to check. Parts share that work out, and leave
// what they do not get to the run that joins them.
void demand_downloads(const JobContext& job, const JobState& state);

// Reads all that the rest of the job will, and writes nothing. It fails as the job would for a
// damaged download or a bad value, and also if kconv wrote the source and it has changed since. Any
// zeros go into `state`.
void check_source(const JobContext& job, JobState& state);

}  // namespace kconv
