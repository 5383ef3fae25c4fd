#pragma once

#include "convert/stages/shards.h"

namespace kconv {

struct DequantOptions {
  // Null to unpack to BF16 and leave plain tensors as they are.
  const Codec* dtype = nullptr;
  uint64_t max_shard_bytes = kUsualShardBytes;
};

// A checkpoint of plain floats that transformers loads: shards, index, config and companions.
Plan plan_dequant(const Weights& weights, const std::string& folder, const DequantOptions& options);

}  // namespace kconv
