// Changes a model's keys by replacing a first split that holds nothing else.
#pragma once

#include "convert/key_edits.h"
#include "formats/io/file_system.h"

namespace kconv {

struct EditOptions {
  KeyEdits edits;
  std::string manifest;  // empty for the usual place
  bool is_dry_run = false;
};

struct EditReport {
  std::string path;      // of the first split
  std::string manifest;  // empty if there is none
  uint64_t size_bytes = 0;
  uint64_t untouched_splits = 0;
  bool was_finished = false;  // the keys were as asked already
  std::vector<std::string> warnings;
};

// `path` is any of the splits. The first is whole at every moment. Any manifest becomes the one
// that its command would have written with these edits; if the process dies between the two files,
// the same call finishes the work.
EditReport edit_first_split(FileSystem& files, const std::string& path, const EditOptions& options);

}  // namespace kconv
