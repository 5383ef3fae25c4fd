// Makes a model of a spine and the files around it.
#pragma once

#include "convert/models/architecture.h"
#include "formats/indexer_file.h"
#include "runtime/store/expert_cache.h"

namespace kconv {

struct StoreOptions {
  std::vector<std::string> homes;  // in place of those that the spine leads to
  std::string indexer;             // empty to look beside the spine, or "none"
  uint64_t cache_bytes = kGiB;
  bool may_be_unused = false;  // otherwise homes and an indexer are refused for any other model
};

// Refuses a store whose manifests or journals show it to be a mixture of checkpoints.
std::unique_ptr<ExpertCache> open_experts(FileSystem& files, const GgufModel& spine,
                                          const StoreOptions& options);

// Adds K3.1's indexer, if there is one, to a model in ds4's dialect. Its files join `inputs`, and
// the model's tensors refer to the result.
std::vector<IndexerTensor> attach_indexer(FileSystem& files, const Spine& spine,
                                          const StoreOptions& options, InputFiles& inputs,
                                          Model& model);

// A model that lacks its indexer is still right while the indexer would keep every position.
struct TextLimit {
  uint64_t tokens = UINT64_MAX;
  std::string refusal;

  // An input error if a text of that length is too long.
  void check(uint64_t token_count) const;
};

// For a model that attach_indexer() gave no indexer.
TextLimit limit_without_indexer(FileSystem& files, const GgufModel& spine,
                                const StoreOptions& options);

}  // namespace kconv
