// A checkpoint's settings that no GGUF key stands for, and that a comparison of keys would miss.
#pragma once

#include "formats/checkpoint.h"
#include "verify/verify.h"

namespace kconv {

// Those that a conversion folds into the weights. A difference is a problem.
void compare_folded_settings(const Checkpoint& checkpoint, const Checkpoint& source,
                             Verdict& verdict);
// Those by which transformers chooses the classes and the type that it loads. A problem if it would
// find none, and otherwise a warning.
void compare_loading_settings(const Checkpoint& checkpoint, const Checkpoint& source,
                              Verdict& verdict);
// Added tokens that an embedding of `rows` has no room for, and that a GGUF therefore leaves out.
void compare_spare_tokens(const Checkpoint& checkpoint, const Checkpoint& source, uint64_t rows,
                          Verdict& verdict);
// Those of transformers' generate(). Publishers change them on purpose, so each gets a warning.
void compare_generation_settings(const Checkpoint& checkpoint, const Checkpoint& source,
                                 Verdict& verdict);

}  // namespace kconv
