// The K types: 256 weights in runs whose scales are small integers times an F16.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_q2_k(Bytes in, std::span<float> out);
void decode_q3_k(Bytes in, std::span<float> out);
void decode_q4_k(Bytes in, std::span<float> out);
void decode_q5_k(Bytes in, std::span<float> out);
void decode_q6_k(Bytes in, std::span<float> out);

void encode_q2_k(const Rows& rows, MutableBytes out);
void encode_q3_k(const Rows& rows, MutableBytes out);
void encode_q4_k(const Rows& rows, MutableBytes out);
void encode_q5_k(const Rows& rows, MutableBytes out);
void encode_q6_k(const Rows& rows, MutableBytes out);

}  // namespace kconv
