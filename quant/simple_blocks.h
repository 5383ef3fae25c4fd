// The types with one F16 scale for every 32 weights.
#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

void decode_q4_0(Bytes in, std::span<float> out);
void decode_q4_1(Bytes in, std::span<float> out);
void decode_q5_0(Bytes in, std::span<float> out);
void decode_q5_1(Bytes in, std::span<float> out);
void decode_q8_0(Bytes in, std::span<float> out);

void encode_q4_0(std::span<const float> in, MutableBytes out);
void encode_q4_1(std::span<const float> in, MutableBytes out);
void encode_q5_0(std::span<const float> in, MutableBytes out);
void encode_q5_1(std::span<const float> in, MutableBytes out);
// The conventional rule, without a search: largest magnitude / 127, halves away from zero.
void encode_q8_0(std::span<const float> in, MutableBytes out);
// The same with halves to even, as numpy rounds.
void encode_q8_0_even(std::span<const float> in, MutableBytes out);

}  // namespace kconv
