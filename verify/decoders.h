// A checkpoint's tokenizer.json says how tokens become text again, which no key of a GGUF does.
#pragma once

#include "formats/checkpoint.h"
#include "verify/verify.h"

namespace kconv {

void compare_decoders(const Checkpoint& checkpoint, const Checkpoint& source, Verdict& verdict);

}  // namespace kconv
