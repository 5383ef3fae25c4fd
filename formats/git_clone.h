// What a clone of a repository with git-lfs says about its files.
#pragma once

#include "formats/io/file_system.h"

namespace kconv {

struct TrackedFile {
  std::string path;               // from the clone's top folder
  std::string blob_id;            // of its contents, or of their pointer
  bool is_pointer = false;        // false also where the patterns are too intricate to tell
  uint32_t modified_seconds = 0;  // when git last saw it
};

// The regular files in git's index. Empty unless the folder is the top of such a clone, with a
// remote.
std::vector<TrackedFile> tracked_files_of(FileSystem& files, const std::string& folder);

inline constexpr std::string_view kPointerStart = "version https://git-lfs.github.com/spec/v1";

// What git hashes before a file's contents.
std::string blob_header(uint64_t size_bytes);
std::string blob_id(std::string_view contents);
// The id that git gives to the pointer that git-lfs makes for a file.
std::string pointer_id(std::string_view sha256, uint64_t size_bytes);

}  // namespace kconv
