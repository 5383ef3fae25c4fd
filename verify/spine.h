#pragma once

#include "formats/spine.h"
#include "verify/verify.h"

namespace kconv {

// Checks a spine's header, its length and its hole. Empty if it cannot be read as a spine.
std::optional<Spine> check_spine(FileSystem& files, const std::string& path, Verdict& verdict);

// Checks the structure of `prefix`.bin.
void check_indexer(FileSystem& files, const std::string& prefix, Verdict& verdict);

}  // namespace kconv
