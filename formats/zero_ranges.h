// Long runs of zeros in a model's files, which is what a broken download often leaves.
#pragma once

#include <mutex>
#include <vector>

#include "quant/bytes.h"

namespace kconv {

struct SourceRange {
  uint32_t source;  // the input's index
  uint64_t offset_bytes;
  uint64_t size_bytes;

  uint64_t end_bytes() const { return offset_bytes + size_bytes; }
  auto operator<=>(const SourceRange&) const = default;
};

// In order, with those that touch joined.
std::vector<SourceRange> joined(std::vector<SourceRange> ranges);

// Safe to share between threads.
class ZeroRanges {
 public:
  // Notes `bytes` if they are all zero, and otherwise any run of 64 KiB. It looks at a few bytes in
  // every 32 KiB until it finds some.
  void scan(uint32_t source, uint64_t offset, Bytes bytes);
  // What has been found since the last call.
  std::vector<SourceRange> take();

 private:
  std::mutex mutex_;
  std::vector<SourceRange> found_;
};

}  // namespace kconv
