// Compares a GGUF's keys, its vocabulary among them, with those that the source gives.
#pragma once

#include "formats/gguf_metadata.h"
#include "verify/verify.h"

namespace kconv {

// Some keys are the publisher's to choose: the context, special tokens, templates and sampling.
// This says which differences in those are problems. The others are warnings.
enum class Choices : uint8_t {
  kFree,  // none, since another tool wrote the file
  kKept,  // a value that has changed; an earlier kconv may only have left a key out
};

// llama.cpp's converter leaves a sliding window out of a GGUF. A config has no such excuse.
enum class KeysOf : uint8_t { kGguf, kCheckpoint };

// A key that changes what the model computes, or how a text is cut into tokens, is a problem.
void compare_keys(const GgufMetadata& found, const GgufMetadata& expected, KeysOf owner,
                  Choices choices, Verdict& verdict);

}  // namespace kconv
