// peft's trainable_token_indices: rows of the embedding or the head that were trained whole.
#pragma once

#include "convert/sources/tied_head.h"

namespace kconv {

// Puts them into the base. A head that is tied to the embedding gets the same rows.
void merge_trained_tokens(const LoraConfig& lora, TiedHead& tied_head, AdapterTensors& tensors);

}  // namespace kconv
