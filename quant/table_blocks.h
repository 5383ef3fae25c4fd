// The types whose 16 levels are unevenly spaced.
#pragma once

#include "quant/rows.h"

namespace kconv {

void decode_iq4_nl(Bytes in, std::span<float> out);
void decode_iq4_xs(Bytes in, std::span<float> out);

void encode_iq4_nl(const Rows& rows, MutableBytes out);
void encode_iq4_xs(const Rows& rows, MutableBytes out);

}  // namespace kconv
