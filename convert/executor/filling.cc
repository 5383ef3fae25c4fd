#include "convert/executor/filling.h"

#include <set>

#include "convert/executor/batches.h"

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

class Filling {
 public:
  Filling(const JobContext& job, const JobState& state, OutputSet& outputs)
      : job_(job),
        outputs_(outputs),
        total_bytes_(share_bytes(job)),
        done_bytes_(finished_bytes(job, state)),
        pool_(job.budget.threads, places_for_lanes(job.plan, job.budget)),
        zeros_(job.plan, outputs.zeros()),
        makers_(job.budget.lanes) {}

  // Ends with everything committed that can be, even after a failure.
  void run(std::span<const Batch> batches) {
    const std::vector<std::span<const Batch>> groups = group_by_work(batches);
    const auto tick = [&] {
      report();
      commit_if_due();
    };
    report();
    try {
      run_lanes(
          makers_.size(), groups.size(), job_.options.supervision,
          [&](size_t lane, size_t group) { carry(makers_[lane], groups[group]); }, tick);
    } catch (...) {
      // If this fails too, the first failure is the one to report.
      const std::exception_ptr first = std::current_exception();
      try {
        outputs_.commit();
      } catch (...) {
        std::rethrow_exception(first);
      }
      throw;
    }
    outputs_.commit();
  }

  // Their buffers make room for other work.
  uint64_t dismiss_makers() {
    for (std::unique_ptr<PieceMaker>& maker : makers_) {
      if (maker) reused_bytes_ += maker->reused_bytes();
      maker.reset();
    }
    return reused_bytes_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void report() const { job_.options.supervision.report({"writing", done_bytes_, total_bytes_}); }

  void commit_if_due() {
    if (Clock::now() - last_commit_ < job_.options.commit_interval) return;
    last_commit_ = Clock::now();
    outputs_.commit();
  }

  // The batches all have the same work.
  void carry(std::unique_ptr<PieceMaker>& maker, std::span<const Batch> batches) {
    if (!maker) {
      maker = std::make_unique<PieceMaker>(job_.plan, job_.budget, pool_, job_.options.supervision,
                                           &zeros_);
    }
    const Bytes bytes = maker->make(batches.front().run(job_.plan));
    for (const Batch& batch : batches) {
      outputs_.write(batch.file, batch.run(job_.plan).first, bytes, maker->digests());
      done_bytes_ += bytes.size();
    }
    if (job_.options.commit_interval.count() == 0) outputs_.commit();
  }

  const JobContext& job_;
  OutputSet& outputs_;
  uint64_t total_bytes_;
  std::atomic<uint64_t> done_bytes_;
  uint64_t reused_bytes_ = 0;
  ComputePool pool_;
  ZeroWatch zeros_;
  std::vector<std::unique_ptr<PieceMaker>> makers_;
  Clock::time_point last_commit_ = Clock::now();
};

}  // namespace

uint64_t fill_pieces(const JobContext& job, const JobState& state, OutputSet& outputs,
                     Consumer* consumer) {
  const std::vector<Batch> batches = make_batches(job, state);
  Filling filling(job, state, outputs);
  size_t start = 0;
  if (consumer != nullptr) {
    // Writing waits while a shard is checked and deleted, so that it never outruns the space.
    const std::vector<size_t> uses = last_uses(job.plan, batches);
    for (const size_t end : std::set(uses.begin(), uses.end())) {
      if (end == batches.size()) break;
      filling.run(std::span(batches).subspan(start, end - start));
      filling.dismiss_makers();
      consumer->delete_finished_shards(&outputs);
      start = end;
    }
  }
  filling.run(std::span(batches).subspan(start));
  return filling.dismiss_makers();
}

}  // namespace kconv
