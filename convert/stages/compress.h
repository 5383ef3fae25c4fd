#pragma once

#include "convert/stages/config_groups.h"
#include "convert/stages/shards.h"

namespace kconv {

struct CompressOptions {
  GroupType type;
  // Without a type, these stay as they are.
  std::optional<GroupType> embedding_type;
  std::optional<GroupType> head_type;
  uint64_t max_shard_bytes = kUsualShardBytes;
};

// A compressed-tensors checkpoint that transformers loads. It needs no known architecture.
Plan plan_compress(const Weights& weights, const std::string& folder,
                   const CompressOptions& options);

}  // namespace kconv
