#include "convert/executor/batches.h"

#include <algorithm>

namespace kconv {
namespace {

constexpr Batch::SourcePosition kNowhere{UINT32_MAX, 0};

// Of its longest read in the first file that it reads.
Batch::SourcePosition position_of(const Plan& plan, const PieceRun& run) {
  std::optional<Extent> longest;
  for (const Piece& piece : run.pieces(plan)) {
    for (const Extent& read : loads_of(plan, piece)) {
      if (!longest ||
          (read.input->index == longest->input->index && read.size_bytes > longest->size_bytes)) {
        longest = read;
      }
    }
  }
  if (!longest) return kNowhere;
  return {longest->input->index, longest->input->place_bytes + longest->offset_bytes};
}

}  // namespace

std::vector<Batch> make_batches(const JobContext& job, const JobState& state) {
  const auto is_wanted = [&](uint32_t piece) { return !state.digests[piece]; };
  std::vector<Batch> batches;
  for (uint32_t index = 0; index < job.plan.files.size(); ++index) {
    if (!job.share[index]) continue;
    const PlannedFile& file = job.plan.files[index];
    const size_t first = batches.size();
    Batch::SourcePosition earliest = kNowhere;
    for (const PieceRun& run :
         cut_runs(job.plan, job.budget, file, is_wanted, job.options.most_batch_pieces)) {
      batches.push_back({{kNowhere, file.first_section, position_of(job.plan, run),
                          run.first - file.first_piece, run.count},
                         index});
      earliest = std::min(earliest, batches.back().work.position);
    }
    for (Batch& batch : std::span(batches).subspan(first)) batch.work.file_position = earliest;
  }
  std::sort(batches.begin(), batches.end());
  return batches;
}

std::vector<size_t> last_uses(const Plan& plan, std::span<const Batch> batches) {
  std::vector<size_t> ends(plan.source.inputs().size());
  for (size_t i = 0; i < batches.size(); ++i) {
    for (const Piece& piece : batches[i].run(plan).pieces(plan)) {
      for (const Extent& read : reads_of(plan, piece)) ends[read.input->index] = i + 1;
    }
  }
  return ends;
}

}  // namespace kconv
