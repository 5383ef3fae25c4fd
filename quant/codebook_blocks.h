// The types that take four or eight weights at a time from a codebook.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_iq1_s(Bytes in, std::span<float> out);
void decode_iq1_m(Bytes in, std::span<float> out);
void decode_iq2_xxs(Bytes in, std::span<float> out);
void decode_iq2_xs(Bytes in, std::span<float> out);
void decode_iq2_s(Bytes in, std::span<float> out);
void decode_iq3_xxs(Bytes in, std::span<float> out);
void decode_iq3_s(Bytes in, std::span<float> out);

void encode_iq1_s(const Rows& rows, MutableBytes out);
void encode_iq1_m(const Rows& rows, MutableBytes out);
void encode_iq2_xxs(const Rows& rows, MutableBytes out);
void encode_iq2_xs(const Rows& rows, MutableBytes out);
void encode_iq2_s(const Rows& rows, MutableBytes out);
void encode_iq3_xxs(const Rows& rows, MutableBytes out);
void encode_iq3_s(const Rows& rows, MutableBytes out);

}  // namespace kconv
