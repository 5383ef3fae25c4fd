// GGUF's MXFP4 block: an E8M0 scale, then 16 bytes where byte j holds E2M1 weights j and j + 16.
#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

void decode_mxfp4(Bytes in, std::span<float> out);

}  // namespace kconv
