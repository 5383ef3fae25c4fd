#pragma once

#include "convert/plan.h"

namespace kconv {

// Looks for zeros in what is read of a plan's source while this lives. Safe to share between
// threads.
class ZeroWatch {
 public:
  // Both must outlive this.
  ZeroWatch(const Plan& plan, ZeroRanges& zeros)
      : checkpoint_(plan.source.checkpoint), zeros_(zeros) {
    if (checkpoint_ != nullptr) checkpoint_->transposer().report_to(&zeros);
  }
  ZeroWatch(const ZeroWatch&) = delete;
  ZeroWatch& operator=(const ZeroWatch&) = delete;
  ~ZeroWatch() {
    if (checkpoint_ != nullptr) checkpoint_->transposer().report_to(nullptr);
  }

  void scan(const ByteSource& source, std::span<const Extent> reads) const {
    for (const Extent& read : reads) {
      if (read.input->place_bytes == 0) {
        zeros_.scan(read.input->index, read.offset_bytes, source.view(read));
      }
    }
  }

 private:
  const Checkpoint* checkpoint_;
  ZeroRanges& zeros_;
};

}  // namespace kconv
