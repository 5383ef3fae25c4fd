// Keeps a result from replacing another model's files.
#pragma once

#include "convert/plan.h"

namespace kconv {

// A usage error if the ordinary file at `path`, which is not empty, may be part of a model.
void refuse_if_part_of_model(FileSystem& files, const std::string& path);
// The same for the files of a plan that is no folder's, and has no manifest yet. It may replace an
// indexer with one, or a GGUF that stands alone.
void refuse_replacing_part_of_model(FileSystem& files, const Plan& plan);

}  // namespace kconv
