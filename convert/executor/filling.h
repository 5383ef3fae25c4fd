#pragma once

#include "convert/executor/output_set.h"

namespace kconv {

// Reads, computes, hashes, writes and commits every selected piece that `state` lacks.
void fill_pieces(const JobContext& job, const JobState& state, OutputSet& outputs);

}  // namespace kconv
