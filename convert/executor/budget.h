// How a job divides its memory.
#pragma once

#include "convert/executor/job.h"

namespace kconv {

struct Budget {
  size_t threads;
  // Each lane carries a batch of pieces from reading to writing, in two buffers of its own.
  size_t lanes;
  uint64_t source_bytes;
  uint64_t output_bytes;
  uint64_t held_bytes;     // of the source, until a download's hash comes to them
  uint64_t minimum_bytes;  // the least --max-memory that this plan runs in

  // With room for the gaps between what is held.
  uint64_t held_space_bytes() const { return held_bytes * 3 / 2; }
};

// What the process has held so far, and what the records of these plans will add.
uint64_t fixed_memory_bytes(std::span<const Plan> plans);

// Also gives the source's Transposer and the plan's compensations their shares. A limit below the
// minimum is a usage error.
Budget divide_memory(FileSystem& files, const Plan& plan, const JobOptions& options,
                     uint64_t fixed_bytes, bool checks_download = false);

}  // namespace kconv
