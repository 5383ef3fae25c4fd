#pragma once

#include <string>

#include "formats/io/file_system.h"

namespace kconv {

struct ModelLocation {
  std::string path;
  bool is_gguf = false;
};

// Resolves what a user typed: a path, a store that holds a spine, the name that a split GGUF was
// asked for under, or the id of a repository in the local Hugging Face cache.
ModelLocation locate_model(FileSystem& files, const std::string& typed);

// What to type for that variant of a checkpoint, such as "fp16". With none, `typed` as it is.
std::string with_variant(FileSystem& files, const std::string& typed, const std::string& variant);

}  // namespace kconv
