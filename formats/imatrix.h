// Importance matrices, in both of llama-imatrix's formats. See docs/formats.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/io/input_file.h"

namespace kconv {

struct ImatrixEntry {
  // F32, at any address: for each matrix of the tensor, the sum of squares of each input.
  Extent sums;
  // The sums fall into as many equal runs as there are counts, each to be divided by its count.
  std::vector<float> counts;
};

// The structure is checked, but the sums, which can be gigabytes, stay in the file.
struct Imatrix {
  std::unique_ptr<InputFile> input;
  std::map<std::string, ImatrixEntry, std::less<>> entries;  // by GGUF tensor name
  std::vector<std::string> datasets;
  uint32_t chunk_count = 0;  // 0 if the file does not say
};

// Tells the formats apart by their first bytes.
Imatrix read_imatrix(FileSystem& files, const std::string& path);

}  // namespace kconv
