#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/io/file_system.h"

namespace kconv {

// One file of a model, held open so that it stays the file that was examined.
struct InputFile {
  uint32_t index;    // its place among the model's files
  std::string name;  // relative to the model's folder
  std::string path;
  std::unique_ptr<File> file;
  FileStatus status;  // when it was opened
  // Not 0 if this stands for a rearranged part of that file, which starts here.
  uint64_t place_bytes = 0;
};

// Pointers keep an InputFile's address fixed while the list grows or moves.
using InputFiles = std::vector<std::unique_ptr<InputFile>>;

// The index of a file that is read along with a model's.
inline constexpr uint32_t kApartFromModel = UINT32_MAX;

// Both refuse a git-lfs pointer in place of the real file.
std::unique_ptr<InputFile> open_input(FileSystem& files, uint32_t index, const std::string& folder,
                                      const std::string& name);
InputFile& add_input(FileSystem& files, InputFiles& inputs, const std::string& folder,
                     const std::string& name);

struct Extent {
  const InputFile* input = nullptr;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;

  uint64_t end_bytes() const { return offset_bytes + size_bytes; }
  Extent part(uint64_t skipped_bytes, uint64_t part_bytes) const {
    return {input, offset_bytes + skipped_bytes, part_bytes};
  }
};

}  // namespace kconv
