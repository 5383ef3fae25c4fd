#pragma once

#include "verify/verify.h"

namespace kconv {

// For a GGUF or a checkpoint that another tool made: decodes each tensor, and reports those that
// are far further from the source than their type explains.
Verdict compare_foreign(FileSystem& files, const std::string& typed, const VerifyOptions& options);

}  // namespace kconv
