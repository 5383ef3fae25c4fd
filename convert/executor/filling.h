#pragma once

#include "convert/executor/consumer.h"
#include "convert/executor/output_set.h"

namespace kconv {

// Reads, computes, hashes, writes and commits every piece of the job's share that `state` lacks.
// Returns how many of those bytes came from an older output. `consumer` may be null.
uint64_t fill_pieces(const JobContext& job, const JobState& state, OutputSet& outputs,
                     Consumer* consumer);

}  // namespace kconv
