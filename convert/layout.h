// A job that has deleted some of its source cannot start over. It is finished in the layout that it
// began with, although a later version, or a file added to the source, would give another.
#pragma once

#include "convert/plan.h"

namespace kconv {

std::string layout_path(const std::string& remains_folder);
// Records the plan's files, each tensor's place and type, and the bytes of all that is no tensor.
void save_layout(FileSystem& files, const std::string& path, const Plan& plan);

// The plan that such a job began with, made from the tensors of this one. Empty if there is no such
// job, if its plan is this one, or if the result lacks its identity, as it does unless every tensor
// follows from the source as it did. `manifest` is empty for the usual place.
std::optional<Plan> plan_as_begun(FileSystem& files, const Plan& plan, const std::string& manifest);

// Such as "notes.md is new", for the small files of that job's source. Empty if they are as then.
std::string source_changes_since_begun(FileSystem& files, const Plan& plan,
                                       const std::string& manifest);

// The rules and the template that the job began with and the plan lacks, with a space before each.
std::string options_since_dropped(FileSystem& files, const Plan& plan, const std::string& manifest);

}  // namespace kconv
