#pragma once

#include "formats/manifest.h"
#include "verify/verify.h"

namespace kconv {

// Hashes every piece of the files that are `readable`, and reports each tensor that differs.
void check_checksums(FileSystem& files, const std::string& root, const ManifestHead& head,
                     ManifestReader& manifest, const std::vector<bool>& readable,
                     const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
