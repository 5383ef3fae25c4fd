// An output is the only copy of a model once --consume-source has deleted any of its source.
#pragma once

#include "convert/executor/job.h"

namespace kconv {

// Refuses a job that would replace such an output. Returns whether its own is one.
bool guard_only_copy(FileSystem& files, const Plan& plan, const JobOptions& options,
                     const Hash& identity);

// The part of that which guards another artifact with files of the same names.
void refuse_taking_neighbours_files(FileSystem& files, const Plan& plan, const JobOptions& options,
                                    bool replaces);

// For any other writer: a usage error if the path is, or is to become, a file or a record of one.
void refuse_if_only_copy(FileSystem& files, const std::string& path,
                         std::string_view remedy = "choose another output");

}  // namespace kconv
