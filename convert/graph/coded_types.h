// Which GGUF types hold a coded weight without loss. See docs/encodings.md.
#pragma once

#include "convert/graph/coded.h"

namespace kconv {

bool holds_exponents(const StoredTensor& scales);
// Whether the weights are floats that have yet to be rounded to codes.
bool is_unrounded(const Coding& c);

// These two need a factor for each matrix beside them.
bool suits_nvfp4(const Coding& c);
bool suits_f8(const Coding& c);
// For a weight whose exact type is Q4_0.
bool suits_q2_0(const Coding& c);
// Q4_1 or Q5_1, for integers of up to as many bits. Null for any other weight.
const Codec* affine_type(const Coding& c);
// F32 if no block type holds it.
const Codec& exact_type(const Coding& c);

// For scales that are stored as floats. False if one is not an E4M3 number for NVFP4, or a power of
// two for MXFP4.
bool pack_fp4(Bytes codes, const Scaling& scaling, const Codec& codec, MutableBytes out);

// Keeps the codes, and rounds each scale and its product with the zero point to F16. False if that
// is beyond F16, or a code beyond the type.
bool pack_affine(CodeKind kind, Bytes codes, const Scaling& scaling, const Codec& codec,
                 MutableBytes out);

}  // namespace kconv
