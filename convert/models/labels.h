// What a GGUF says about its model, besides how to compute it.
#pragma once

#include <string>

#include "formats/checkpoint.h"
#include "formats/gguf_metadata.h"

namespace kconv {

// The folder's name or, in the hub's cache, the repository's. Empty if the folder's is a commit's
// hash, or is not text.
std::string model_name_of(const std::string& folder);

// The licence in the model card, and the sampling settings in generation_config.json.
void write_labels(const Checkpoint& checkpoint, GgufMetadata& metadata);

}  // namespace kconv
