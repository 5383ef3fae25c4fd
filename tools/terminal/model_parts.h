// Keeps a program's small results from replacing a model's files.
#pragma once

#include <string>

namespace kconv {

// A usage error if the ordinary file at `path`, which is not empty, may be part of a model.
void refuse_if_part_of_model(const std::string& path);

}  // namespace kconv
