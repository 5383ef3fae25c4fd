#pragma once

#include "convert/executor/batches.h"

namespace kconv {

// Takes batches through the lanes. Whatever they read is looked through for zeros, and goes into
// the hashes of the download.
class SourcePass {
 public:
  // Gets a maker that has loaded the one work of these batches.
  using Use = std::function<void(PieceMaker&, std::span<const Batch>)>;

  // Both must outlive this.
  SourcePass(const JobContext& job, ZeroRanges& zeros);

  // `tick` is as for run_lanes(). Where a bad value comes from a damaged download, that is the
  // error.
  void run(std::span<const Batch> batches, const Use& use, const std::function<void()>& tick);
  // Of everything that its makers have made.
  uint64_t reused_bytes() const { return reused_bytes_; }

 private:
  const JobContext& job_;
  ComputePool pool_;
  ZeroWatch zeros_;
  uint64_t reused_bytes_ = 0;
};

}  // namespace kconv
