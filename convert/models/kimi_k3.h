// Kimi K3 has two GGUF dialects. ds4's keeps the checkpoint's tensors as they are, so the
// architecture names those, and llama.cpp's is derived from it. See docs/kimi-k3-model.md.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// K3.1's indexer is no part of a spine. A model in ds4's dialect that has one holds its tensors as
// "blk.N.indexer." and the checkpoint's own names, and this key.
inline constexpr std::string_view kIndexerTopKKey = "attention.indexer.top_k";

// Moonshot ships Python in place of a template. This has its turns and thinking, but no tools.
extern const std::string_view kKimiK3ChatTemplate;

// Checks every shape that it depends on, since the model may come from anyone's spine.
void translate_kimi_k3(Model& model);

}  // namespace kconv
