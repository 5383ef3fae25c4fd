// The hash of a checkpoint's resident tensors, which tells whether a spine and experts that were
// written apart belong together.
#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

// As in Origin. A job that has filled a whole spine knows it already. One that writes only experts
// reads what the spine would be made from, unless its manifest has the hash for the same files.
Hash resident_hash(const JobContext& job, const JobState& state);
// That reading, for the plan of a whole spine.
Hash read_resident_hash(const Plan& spine, size_t lanes, const Supervision& supervision);

}  // namespace kconv
