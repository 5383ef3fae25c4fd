// The types for models that were trained with weights of -1, 0 and 1, or with signs alone.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_tq1_0(Bytes in, std::span<float> out);
void decode_tq2_0(Bytes in, std::span<float> out);
void decode_q1_0(Bytes in, std::span<float> out);
void decode_q2_0(Bytes in, std::span<float> out);

void encode_tq1_0(const Rows& rows, MutableBytes out);
void encode_tq2_0(const Rows& rows, MutableBytes out);

}  // namespace kconv
