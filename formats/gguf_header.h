#pragma once

#include "formats/gguf.h"

namespace kconv {

// A GGUF header in memory, written again with the same tensors and these keys.
std::string with_gguf_keys(Bytes header, const GgufMetadata& keys);

}  // namespace kconv
