// Folders as the Hugging Face client leaves them.
#pragma once

#include <string>

namespace kconv {

inline constexpr const char* kCommit = "0123456789abcdef0123456789abcdef01234567";

// Makes the folder look like a --local-dir.
void write_download_records(const std::string& folder);
// Copies its files to a cache, and returns the snapshot. `repository` is as in "org--name".
std::string add_to_cache(const std::string& folder, const std::string& cache,
                         const std::string& repository, const std::string& commit);

}  // namespace kconv
