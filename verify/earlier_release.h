// Judges what bytes could not, in an artifact whose manifest records another plan than today's.
#pragma once

#include "convert/plan.h"
#include "verify/verify.h"

namespace kconv {

// `doubts` are of the pieces that are intact, but that `plan` does not make again. They become
// problems unless the files mean what the source does. Only files whose names have that `start`
// are looked at.
void judge_earlier_release(FileSystem& files, const Plan& plan, const std::string& manifest,
                           std::string_view start, std::span<const Problem> doubts,
                           const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
