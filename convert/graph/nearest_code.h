// Rounding one number to a code of a source encoding.
#pragma once

#include "quant/codes.h"

namespace kconv {

// Ties go to the even code, and a value beyond the range to its end. `bits` is an integer's width.
uint8_t nearest_code(CodeKind kind, unsigned bits, float value);

}  // namespace kconv
