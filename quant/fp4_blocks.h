// The types whose weights are E2M1 floats.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_mxfp4(Bytes in, std::span<float> out);
void decode_nvfp4(Bytes in, std::span<float> out);

void encode_mxfp4(const Rows& rows, MutableBytes out);

}  // namespace kconv
