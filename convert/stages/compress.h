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
  uint64_t max_memory_bytes = UINT64_MAX;  // the job's, which the plan alone could exceed
  // The plan is that of an artifact that exists, so whether it would load is not asked again.
  bool is_recorded = false;
  bool repacks = true;  // weights whose own codes fit the type keep them; 0.1.0 rounded them again
  bool names_embeddings = true;   // in the config; 0.1.0 left out those of the linear layers' type
  bool spares_tower = true;       // a vision tower that may not load packed; 0.1.0 packed any
  bool unties_text_model = true;  // where its head is quantized; 0.1.0 left it tied
};

// A compressed-tensors checkpoint. Refuses a model_type that transformers has not been seen to load
// in this form.
Plan plan_compress(const Weights& weights, const std::string& folder,
                   const CompressOptions& options);

}  // namespace kconv
