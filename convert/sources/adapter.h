// A LoRA adapter, beside a checkpoint's tensors or among them. See docs/adapters.md.
#pragma once

#include "convert/sources/weights.h"

namespace kconv {

// Whether a merge has changed a head or an embedding and left both, so that they may differ.
bool is_untied_by_adapter(const Weights& weights);

// Turns the weights as they are stored, the adapter's included, into those of the merged model. An
// input error if any part of an adapter cannot be applied.
void merge_adapter(const Checkpoint& checkpoint, std::vector<Weight>& weights,
                   std::vector<DroppedTensors>& dropped, std::vector<std::string>& notes);

// transformers then ties a multimodal model's head, whatever the outer config says.
bool ties_text_model(const Json& config);

}  // namespace kconv
