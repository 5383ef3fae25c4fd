// Importance matrices, in both of llama-imatrix's formats. See docs/formats.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/gguf.h"

namespace kconv {

// The sums of products of the inputs that one or more weights share, within bands of columns.
struct CovarianceEntry {
  std::string name;
  Extent sums;                // F32: for each matrix, the triangle of each band
  std::vector<float> tokens;  // for each matrix; there is one if all of a stack's share the input
  uint64_t band_columns;      // of every band but perhaps the last
};

struct ImatrixEntry {
  // F32, at any address: for each matrix of the tensor, the sum of squares of each input.
  Extent sums;
  // The sums fall into as many equal runs as there are counts, each to be divided by its count.
  std::vector<float> counts;
  std::shared_ptr<const CovarianceEntry> covariance;  // may be null
};

inline constexpr std::string_view kLookUpName = "token_embd.look_up";

// The structure is checked, but the sums, which can be gigabytes, stay in the file.
struct Imatrix {
  std::unique_ptr<InputFile> input;
  std::map<std::string, ImatrixEntry, std::less<>> entries;  // by GGUF tensor name
  // The KL divergence that noise of variance 1 in each of a weight's outputs would cause, going by
  // a little of it. Those of an embedding's rows are under kLookUpName. All are above 0.
  std::map<std::string, float, std::less<>> sensitivities;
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
// The sums and the tokens of an input.
std::array<GgufTensor, 2> covariance_tensors(const std::string& input, uint64_t matrices,
                                             uint64_t columns, uint64_t band_columns);
struct CovarianceUse {
  std::string weight, input;
  uint64_t band_columns;
};
void list_covariances(std::span<const CovarianceUse> uses, GgufMetadata& metadata);
// Gives the tensor that has a value for each name, which is 0 if it was not found out.
GgufTensor list_sensitivities(std::span<const std::string> names, GgufMetadata& metadata);

}  // namespace kconv
