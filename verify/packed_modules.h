// kconv takes from a checkpoint's tensors which modules are packed. Engines take it from the
// config.
#pragma once

#include "convert/sources/weights.h"
#include "verify/verify.h"

namespace kconv {

// Reports a config that has an engine look for a module in another form than it is stored in. A
// mismatch that the source has too passes, since it may suit some engine.
void report_packing_mismatch(const Weights& found, const Weights& source, Verdict& verdict);

}  // namespace kconv
