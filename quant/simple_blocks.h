// The types with evenly spaced levels, and one F16 scale for every 32 weights.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_q4_0(Bytes in, std::span<float> out);
void decode_q4_1(Bytes in, std::span<float> out);
void decode_q5_0(Bytes in, std::span<float> out);
void decode_q5_1(Bytes in, std::span<float> out);

void encode_q4_0(const Rows& rows, MutableBytes out);
void encode_q4_1(const Rows& rows, MutableBytes out);
void encode_q5_0(const Rows& rows, MutableBytes out);
void encode_q5_1(const Rows& rows, MutableBytes out);

}  // namespace kconv
