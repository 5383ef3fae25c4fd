#include "convert/executor/filling.h"

#include <algorithm>
#include <set>

#include "convert/executor/source_changes.h"
#include "convert/executor/source_pass.h"
#include "convert/executor/zero_report.h"

namespace kconv {
namespace {

class Filling {
 public:
  Filling(const JobContext& job, const JobState& state, OutputSet& outputs)
      : job_(job),
        state_(state),
        outputs_(outputs),
        total_bytes_(share_bytes(job)),
        done_bytes_(finished_bytes(job, state)),
        pass_(job, outputs.zeros()) {}

  void fill(std::span<const Batch> batches) {
    const auto tick = [&] {
      report();
      if (Clock::now() - last_commit_ >= job_.options.commit_interval) commit();
    };
    report();
    then_commit([&] {
      pass_.run(
          batches, [&](PieceMaker& maker, std::span<const Batch> group) { write(maker, group); },
          tick);
    });
  }

  // Of the shards that no batch has passed through.
  void check_other_downloads() {
    then_commit([&] { job_.downloads.finish_all(job_.budget.lanes); });
  }

  uint64_t reused_bytes() const { return pass_.reused_bytes(); }

 private:
  using Clock = std::chrono::steady_clock;

  void report() const { job_.options.supervision.report({"writing", done_bytes_, total_bytes_}); }

  // Ends with everything committed that can be, even after a failure.
  void then_commit(const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      // If this fails too, the first failure is the one to report.
      const std::exception_ptr first = std::current_exception();
      try {
        commit();
        take_back_damage();
      } catch (...) {
        std::rethrow_exception(first);
      }
      throw;
    }
    commit();
  }

  void commit() {
    last_commit_ = Clock::now();
    outputs_.commit();
    name_new_zeros();
  }

  // A run of zeros may grow from one commit to the next, but its tensor is named once.
  void name_new_zeros() {
    const std::vector<SourceRange> zeros = outputs_.committed_zeros();
    if (std::exchange(zero_count_, zeros.size()) == zeros.size()) return;
    for (const ZeroFinding& finding : suspect_zeros(job_, zeros)) {
      if (finding.tensor.empty() || !named_.insert(finding.tensor).second) continue;
      job_.options.on_warning(finding.message);
    }
  }

  // No file is published before its shards have passed, so these are all in temporaries.
  void take_back_damage() {
    const Plan& plan = job_.plan;
    const std::vector<uint32_t> damaged = job_.downloads.damaged();
    if (damaged.empty()) return;
    std::vector<uint32_t> pieces;
    for (size_t file = 0; file < plan.files.size(); ++file) {
      if (state_.files[file] != FileState::kStarted) continue;
      for (uint32_t i = plan.files[file].first_piece; i < plan.files[file].end_piece; ++i) {
        const std::vector<uint32_t> inputs = inputs_of(plan, {&plan.pieces[i], 1});
        if (state_.digests[i] && std::ranges::find_first_of(inputs, damaged) != inputs.end() &&
            consumed_input(plan, plan.pieces[i]) == nullptr) {
          pieces.push_back(i);
        }
      }
    }
    outputs_.take_back(pieces);
  }

  void write(PieceMaker& maker, std::span<const Batch> batches) {
    const Bytes bytes = maker.make_loaded();
    for (const Batch& batch : batches) {
      outputs_.write(batch.file, batch.run(job_.plan).first, bytes, maker.digests());
      done_bytes_ += bytes.size();
    }
    if (job_.options.commit_interval.count() == 0) outputs_.commit();
  }

  const JobContext& job_;
  const JobState& state_;
  OutputSet& outputs_;
  uint64_t total_bytes_;
  std::atomic<uint64_t> done_bytes_;
  SourcePass pass_;
  Clock::time_point last_commit_ = Clock::now();
  size_t zero_count_ = 0;
  std::set<std::string> named_;  // tensors with zeros
};

}  // namespace

uint64_t fill_pieces(const JobContext& job, const JobState& state, OutputSet& outputs,
                     Consumer* consumer) {
  const std::vector<Batch> batches = make_batches(job, state);
  Filling filling(job, state, outputs);
  size_t start = 0;
  if (consumer != nullptr && !state.keeps_source) {
    // Writing waits while a shard is checked and deleted, so that it never outruns the space.
    const std::vector<size_t> uses = last_uses(job.plan, batches);
    for (const size_t end : std::set(uses.begin(), uses.end())) {
      if (end == batches.size()) break;
      filling.fill(std::span(batches).subspan(start, end - start));
      consumer->delete_finished_shards(&outputs);
      start = end;
    }
  }
  filling.fill(std::span(batches).subspan(start));
  filling.check_other_downloads();
  return filling.reused_bytes();
}

}  // namespace kconv
