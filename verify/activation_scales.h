// kconv leaves out a checkpoint's scales for activations, but engines apply them.
#pragma once

#include "formats/checkpoint.h"
#include "verify/verify.h"

namespace kconv {

// Each calibration finds its own, so those that differ from the source's need only be usable.
void check_activation_scales(const Checkpoint& found, const Checkpoint& source, Verdict& verdict);

}  // namespace kconv
