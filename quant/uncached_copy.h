#pragma once

#include "quant/bytes.h"

namespace kconv {

// Copies to memory without bringing `to` into the CPU's caches, for data whose next reader is a
// device.
void copy_uncached(Bytes from, MutableBytes to);

}  // namespace kconv
