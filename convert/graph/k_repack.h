// Integer codes as K-quant blocks, for weights that have one scale for every 256 or more.
#pragma once

#include "convert/graph/coded.h"

namespace kconv {

// The K-quant with as many bits as the codes, if it holds them and is smaller than their exact
// type.
const Codec* k_type(const Coding& c);

// False if a code or a zero point is beyond the type.
bool pack_k(CodeKind kind, Bytes codes, const Scaling& scaling, const Codec& codec,
            MutableBytes out);

}  // namespace kconv
