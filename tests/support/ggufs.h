// Making and reading GGUFs and importance matrices.
#pragma once

#include "formats/gguf.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"

namespace kconv {

// The dtypes are GGUF types.
void write_gguf(const std::string& path, const GgufMetadata& metadata, const RawTensors& tensors);
// With no keys but an architecture and a number of layers.
void write_model(const std::string& path, const RawTensors& tensors, uint32_t layers = 1);
RawTensors gguf_tensors(const std::string& path);
GgufMetadata gguf_keys(const std::string& path);

struct SumsAndCounts {
  std::vector<float> sums;
  std::vector<float> counts;
};
using ImatrixEntries = std::map<std::string, SumsAndCounts>;

// Both say that they are of 3 chunks of "texts/wiki.txt". The older takes the first count only.
void write_imatrix(const std::string& path, const ImatrixEntries& entries);
void write_legacy_imatrix(const std::string& path, const ImatrixEntries& entries);

JobReport requantize(const std::string& source, const std::string& out,
                     const QuantizeOptions& options = {}, const JobOptions& job = {},
                     FileSystem& files = system_files());

}  // namespace kconv
