#include "convert/executor/source_changes.h"

#include <algorithm>
#include <mutex>

#include "convert/executor/source_buffer.h"
#include "convert/executor/zero_watch.h"
#include "quant/error.h"

namespace kconv {

void refuse_changing(const InputFile& input) {
  fail_input(
      "{}: changed while it was being read; run the command again once nothing is writing to it",
      input.path);
}

const InputFile* consumed_input(const Plan& plan, const Piece& piece) {
  const std::vector<const InputFile*> inputs = plan.source.inputs();
  for (const Extent& read : reads_of(plan, piece)) {
    if (inputs[read.input->index]->status.is_consumed) return inputs[read.input->index];
  }
  return nullptr;
}

std::vector<uint32_t> changed_pieces(const JobContext& job, const JobState& state,
                                     std::span<const SourceStamp> recorded, bool wants_all,
                                     ZeroRanges& zeros) {
  const Plan& plan = job.plan;
  std::vector<bool> is_suspect;
  for (const SourceStamp& stamp : source_stamps(plan)) {
    is_suspect.push_back(std::ranges::count(recorded, stamp) == 0);
  }
  std::vector<std::pair<uint32_t, Hash>> suspects;
  uint64_t total_bytes = 0;
  for (uint32_t i = 0; i < plan.pieces.size(); ++i) {
    const std::optional<PieceDigest>& digest = state.digests[i];
    if (!digest || (job.is_only_copy && consumed_input(plan, plan.pieces[i]) != nullptr) ||
        std::ranges::none_of(reads_of(plan, plan.pieces[i]),
                             [&](const Extent& read) { return is_suspect[read.input->index]; })) {
      continue;
    }
    suspects.emplace_back(i, digest->source);
    total_bytes += plan.pieces[i].size_bytes;
  }

  std::vector<std::unique_ptr<SourceBuffer>> buffers(job.budget.lanes);
  std::atomic<uint64_t> done_bytes = 0;
  const ZeroWatch watch(plan, zeros);
  std::atomic<bool> is_settled = false;
  std::mutex mutex;
  std::vector<uint32_t> changed;
  const auto compare = [&](size_t lane, size_t index) {
    if (is_settled) return;
    if (!buffers[lane]) buffers[lane] = std::make_unique<SourceBuffer>(job.budget.source_bytes);
    const Piece& piece = plan.pieces[suspects[index].first];
    const std::vector<Extent> reads = reads_of(plan, piece);
    buffers[lane]->load(reads);
    watch.scan(*buffers[lane], reads);
    done_bytes += piece.size_bytes;
    if (SourceHasher(*buffers[lane], reads).finish() == suspects[index].second) return;
    const std::lock_guard lock(mutex);
    changed.push_back(suspects[index].first);
    is_settled = !wants_all;
  };
  const Supervision& supervision = job.options.supervision;
  run_lanes(buffers.size(), suspects.size(), supervision, compare, [&] {
    if (total_bytes != 0) supervision.report({"comparing the source", done_bytes, total_bytes});
  });
  std::ranges::sort(changed);
  return changed;
}

}  // namespace kconv
