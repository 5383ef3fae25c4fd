// The order in which a job's remaining pieces are made.
#pragma once

#include "convert/executor/job_state.h"
#include "convert/executor/piece_maker.h"

namespace kconv {

// What is written to one file in one transfer.
struct Batch {
  using SourcePosition = std::pair<uint32_t, uint64_t>;  // input file and offset

  // What is to be made. A file and its copies have the same sections.
  struct Work {
    SourcePosition file_position;
    uint32_t first_section;
    SourcePosition position;
    uint32_t pieces_before;  // in the file
    uint32_t piece_count;

    auto operator<=>(const Work&) const = default;
  };

  Work work;
  uint32_t file;

  PieceRun run(const Plan& plan) const {
    return {plan.files[file].first_piece + work.pieces_before, work.piece_count};
  }
  auto operator<=>(const Batch&) const = default;
};

// In the source's order, but a file at a time, so that few are open and each is published early.
std::vector<Batch> make_batches(const JobContext& job, const JobState& state);

// For each of the source's inputs, how many batches come before it is no longer needed.
std::vector<size_t> last_uses(const Plan& plan, std::span<const Batch> batches);

}  // namespace kconv
