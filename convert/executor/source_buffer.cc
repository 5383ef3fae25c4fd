#include "convert/executor/source_buffer.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "quant/error.h"

namespace kconv {
namespace {

bool comes_before(const Extent& a, const Extent& b) {
  return std::tuple(a.input->index, a.input->place_bytes, a.offset_bytes) <
         std::tuple(b.input->index, b.input->place_bytes, b.offset_bytes);
}

// Widens each extent to whole blocks, and joins those that then touch.
std::vector<Extent> aligned_runs(std::vector<Extent> extents) {
  std::sort(extents.begin(), extents.end(), comes_before);
  std::vector<Extent> runs;
  for (const Extent& extent : extents) {
    const uint64_t start = round_down(extent.offset_bytes, kStreamAlignment);
    if (runs.empty() || runs.back().input != extent.input || runs.back().end_bytes() < start) {
      runs.push_back({extent.input, start, 0});
    }
    Extent& run = runs.back();
    run.size_bytes =
        std::max(run.size_bytes, round_up(extent.end_bytes(), kStreamAlignment) - run.offset_bytes);
  }
  return runs;
}

}  // namespace

uint64_t SourceBuffer::footprint_bytes(std::vector<Extent> extents) {
  uint64_t total = 0;
  for (const Extent& run : aligned_runs(std::move(extents))) total += run.size_bytes;
  return total;
}

void SourceBuffer::load(std::vector<Extent> extents) {
  runs_ = aligned_runs(std::move(extents));
  run_starts_.clear();
  uint64_t used = 0;
  for (Extent& run : runs_) {
    require(used + run.size_bytes <= memory_.bytes().size());
    const uint64_t in_file =
        std::min(run.size_bytes, run.input->status.size_bytes - run.offset_bytes);
    run.input->file->stream_in(run.offset_bytes, memory_.bytes().subspan(used, in_file));
    run_starts_.push_back(used);
    used += std::exchange(run.size_bytes, in_file);
  }
}

Bytes SourceBuffer::view(const Extent& extent) const {
  const auto after = std::upper_bound(runs_.begin(), runs_.end(), extent, comes_before);
  require(after != runs_.begin());
  const size_t index = after - runs_.begin() - 1;
  const Extent& run = runs_[index];
  require(run.input == extent.input && extent.end_bytes() <= run.end_bytes());
  return memory_.bytes().subspan(run_starts_[index] + extent.offset_bytes - run.offset_bytes,
                                 extent.size_bytes);
}

void SourceHasher::advance_through(const Extent& part) {
  const Extent& first = extents_.front();
  const uint64_t start = first.offset_bytes + hashed_bytes_;
  if (part.input != first.input || part.end_bytes() <= start ||
      part.end_bytes() > first.end_bytes()) {
    return;
  }
  hasher_.add(source_.view({first.input, start, part.end_bytes() - start}));
  hashed_bytes_ += part.end_bytes() - start;
}

Hash SourceHasher::finish() {
  for (const Extent& extent : extents_) {
    const uint64_t skipped = std::exchange(hashed_bytes_, 0);
    hasher_.add(source_.view(extent).subspan(skipped));
  }
  return hasher_.result();
}

}  // namespace kconv
