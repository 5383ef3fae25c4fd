// The K types: 256 weights in sub-blocks whose scales are small integers times an F16.
#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

void decode_q4_k(Bytes in, std::span<float> out);
void decode_q5_k(Bytes in, std::span<float> out);
void decode_q6_k(Bytes in, std::span<float> out);

void encode_q4_k(std::span<const float> in, MutableBytes out);
void encode_q5_k(std::span<const float> in, MutableBytes out);
void encode_q6_k(std::span<const float> in, MutableBytes out);

}  // namespace kconv
