#pragma once

#include "convert/executor/job.h"

namespace kconv {

// Refuses a job that would replace an output whose source is gone. Returns whether this one's is.
bool guard_only_copy(FileSystem& files, const Plan& plan, const JobOptions& options,
                     const Hash& identity);

}  // namespace kconv
