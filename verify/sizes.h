#pragma once

#include <span>

#include "formats/manifest.h"
#include "verify/verify.h"

namespace kconv {

struct FolderSizes {
  static constexpr uint64_t kAbsent = UINT64_MAX;

  std::vector<uint64_t> sizes;  // for each name asked about
  std::vector<Problem> strays;
};

// Looks for other files only if `lists`. The folder need not exist.
FolderSizes examine_folder(FileSystem& files, const std::string& folder,
                           std::span<const std::string> names, bool lists,
                           const VerifyOptions& options);

// `found_bytes` may be kAbsent.
Problem size_problem(const std::string& path, uint64_t found_bytes, uint64_t expected_bytes);

// Checks that each of `expected`, relative to `root`, is there at its size, if it is `wanted`. With
// `owns_root`, the folders that hold them must hold nothing else. Returns which of them passed.
std::vector<bool> check_sizes(FileSystem& files, const std::string& root,
                              std::span<const ManifestFile> expected,
                              const std::vector<bool>& wanted, bool owns_root,
                              const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
