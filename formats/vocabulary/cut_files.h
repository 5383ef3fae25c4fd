#pragma once

#include "formats/checkpoint.h"

namespace kconv {

// An input error if `input`, a companion that a loader would use, was cut short. Unlike
// read_vocabulary(), this takes a tokenizer of any kind.
void expect_whole_companion(const Checkpoint& checkpoint, const InputFile& input);

}  // namespace kconv
