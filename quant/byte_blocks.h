// The types with a byte for each weight.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_q8_0(Bytes in, std::span<float> out);
void decode_q8_1(Bytes in, std::span<float> out);

// The conventional rule, without a search: largest magnitude / 127, halves away from zero.
void encode_q8_0(const Rows& rows, MutableBytes out);
// The same with halves to even, as numpy rounds.
void encode_q8_0_even(const Rows& rows, MutableBytes out);

}  // namespace kconv
