#include "convert/executor/source_pass.h"

#include "convert/executor/hash_feed.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::vector<std::span<const Batch>> group_by_work(std::span<const Batch> batches) {
  std::vector<std::span<const Batch>> groups;
  for (size_t first = 0, end = 0; first < batches.size(); first = end) {
    while (end < batches.size() && batches[end].work == batches[first].work) ++end;
    groups.push_back(batches.subspan(first, end - first));
  }
  return groups;
}

}  // namespace

SourcePass::SourcePass(const JobContext& job, ZeroRanges& zeros)
    : job_(job),
      pool_(job.budget.threads, places_for_lanes(job.plan, job.budget)),
      zeros_(job.plan, zeros) {}

void SourcePass::run(std::span<const Batch> batches, const Use& use,
                     const std::function<void()>& tick) {
  const std::vector<std::span<const Batch>> groups = group_by_work(batches);
  std::vector<PieceRun> runs;
  runs.reserve(groups.size());
  for (const std::span<const Batch> group : groups) runs.push_back(group.front().run(job_.plan));

  std::vector<std::span<const Piece>> under_way(job_.budget.lanes);
  try {
    HashFeed feed(job_, runs);
    std::vector<std::unique_ptr<PieceMaker>> makers(job_.budget.lanes);
    const auto carry = [&](size_t lane, size_t index) {
      std::unique_ptr<PieceMaker>& maker = makers[lane];
      feed.pass(index, [&]() -> const SourceBuffer& {
        if (!maker) {
          maker = std::make_unique<PieceMaker>(job_.plan, job_.budget, pool_,
                                               job_.options.supervision, &zeros_);
        }
        return maker->load(runs[index]);
      });
      under_way[lane] = runs[index].pieces(job_.plan);
      use(*maker, groups[index]);
      under_way[lane] = {};
    };
    run_lanes(makers.size(), runs.size(), job_.options.supervision, carry, tick);
    for (const std::unique_ptr<PieceMaker>& maker : makers) {
      if (maker) reused_bytes_ += maker->reused_bytes();
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    for (const std::span<const Piece> pieces : under_way) {
      const std::vector<uint32_t> suspects = inputs_of(job_.plan, pieces);
      for (const uint32_t input : suspects) job_.downloads.demand(input);
      job_.downloads.finish(suspects, job_.budget.lanes);
    }
    throw;
  }
}

}  // namespace kconv
