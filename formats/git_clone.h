// What a clone with git-lfs leaves on disk about its large files.
#pragma once

#include "formats/io/file_system.h"

namespace kconv {

struct LargeFile {
  std::string path;  // from the clone's top folder
  std::string sha256;
  uint64_t size_bytes = 0;
  uint32_t modified_seconds = 0;  // when git last saw it
};

bool is_lfs_clone(FileSystem& files, const std::string& folder);

// The files of git's index whose contents git-lfs holds.
std::vector<LargeFile> large_files_of(FileSystem& files, const std::string& clone);

}  // namespace kconv
