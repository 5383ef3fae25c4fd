// A job that has deleted some of its source cannot start over, so it needs its other inputs as they
// are. Until it ends, a record in each of their folders tells other writers so.
#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

// Neither fails the job, whose source may be on a disk that is full or read-only.
void mark_needed_inputs(const JobContext& job);
void unmark_needed_inputs(const JobContext& job);

// Whether the job with that manifest has marked the file as one of its own.
bool is_needed_by(FileSystem& files, const std::string& manifest, const std::string& path);

// A usage error if such a job needs the file at any of the paths.
void refuse_if_needed(FileSystem& files, std::span<const std::string> paths,
                      std::string_view remedy = "choose another output");

}  // namespace kconv
