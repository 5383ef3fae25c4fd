#pragma once

#include <span>

#include "formats/manifest.h"
#include "verify/verify.h"

namespace kconv {

// Checks that each of `expected`, relative to `root`, is there at its size. With `owns_root`, the
// folders that hold them must hold nothing else. Returns which of the files passed.
std::vector<bool> check_sizes(FileSystem& files, const std::string& root,
                              std::span<const ManifestFile> expected, bool owns_root,
                              const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
