#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

// For an input that changed after this run opened it.
[[noreturn]] void refuse_changing(const InputFile& input);

// Null unless the piece is made from a shard that has been deleted.
const InputFile* consumed_input(const Plan& plan, const Piece& piece);

// The finished pieces whose source bytes are no longer the same, in order. It reads only the files
// whose stamps are not among those `recorded`: a copy has new times but the same bytes, and a
// fine-tune the same headers but other bytes. Unless it `wants_all`, it stops soon after the first.
std::vector<uint32_t> changed_pieces(const JobContext& job, const JobState& state,
                                     std::span<const SourceStamp> recorded, bool wants_all,
                                     ZeroRanges& zeros);

}  // namespace kconv
