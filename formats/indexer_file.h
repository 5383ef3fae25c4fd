// Kimi K3.1's indexer tensors, which ds4 takes from a file beside the spine. See
// docs/expert-store.md.
#pragma once

#include <vector>

#include "formats/safetensors.h"

namespace kconv {

inline constexpr std::string_view kIndexerMagic = "K3IX";

struct IndexerTensor {
  uint32_t layer;
  StoredTensor stored;  // named by what follows "indexer."
};

// In both, `tensors` are all of the file's, sorted by layer and name.

// What comes between the data of tensor `index` and that of the one before.
std::string indexer_bytes_before(std::span<const IndexerTensor> tensors, size_t index);
// The JSON file, cut at each place where a tensor's SHA-256 goes.
std::vector<std::string> indexer_description(std::span<const IndexerTensor> tensors,
                                             const Json& config);

std::vector<IndexerTensor> read_indexer(const InputFile& input);
// From the JSON file.
uint64_t read_indexer_top_k(const InputFile& input);
// Empty if the JSON file does not list the tensor.
std::string listed_sha256(const Json& description, const IndexerTensor& tensor);

}  // namespace kconv
