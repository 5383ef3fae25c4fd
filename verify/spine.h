#pragma once

#include "formats/spine.h"
#include "verify/verify.h"

namespace kconv {

// Checks a spine's header, its length and its hole. Empty if it cannot be read as a spine.
std::optional<Spine> check_spine(FileSystem& files, const std::string& path, Verdict& verdict);

// Checks the structure of `prefix`.bin and `prefix`.json, and with `checksums` that the tensors in
// the one have the hashes in the other.
void check_indexer(FileSystem& files, const std::string& prefix, bool checksums, Verdict& verdict);
Problem missing_indexer(const std::string& path);

}  // namespace kconv
