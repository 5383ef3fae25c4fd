// meta/tensor_inventory_offsets.json: where each tensor lies in a checkpoint's shards. See
// docs/expert-store.md.
#pragma once

#include "formats/checkpoint.h"

namespace kconv {

inline constexpr std::string_view kInventoryName = "tensor_inventory_offsets.json";

// The text, in a part for each shard.
std::vector<std::string> inventory_of(const Checkpoint& checkpoint);

// The extents have their tensors' sizes, and are of `input` only for want of any other file.
std::vector<StoredTensor> read_inventory(const InputFile& input);

}  // namespace kconv
