// A LoRA adapter, beside a checkpoint's tensors or among them. See docs/adapters.md.
#pragma once

#include "convert/sources/weights.h"

namespace kconv {

// Turns the weights as they are stored, the adapter's included, into those of the merged model. An
// input error if any part of an adapter cannot be applied.
void merge_adapter(const Checkpoint& checkpoint, std::vector<Weight>& weights,
                   std::vector<DroppedTensors>& dropped, std::vector<std::string>& notes);

}  // namespace kconv
