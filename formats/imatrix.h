// Importance matrices, in both of llama-imatrix's formats. See docs/formats.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/gguf.h"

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

// The parts of a new file, in the GGUF format.
GgufMetadata imatrix_metadata(const std::string& dataset, uint32_t chunk_count,
                              uint32_t chunk_size);
// The sums and the counts. Experts have a count each, and any other tensor has one in all.
std::array<GgufTensor, 2> imatrix_tensors(const std::string& name, uint64_t matrices,
                                          uint64_t columns, bool are_experts);

}  // namespace kconv
