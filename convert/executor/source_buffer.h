#pragma once

#include <span>
#include <vector>

#include "convert/graph/tensor.h"
#include "formats/hash.h"
#include "formats/io/stream_buffer.h"

namespace kconv {

// Source bytes that were read ahead, past the page cache, in as few transfers as cover them.
class SourceBuffer final : public ByteSource {
 public:
  // The capacity that loading these extents takes. That of a union is at most the sum.
  static uint64_t footprint_bytes(std::vector<Extent> extents);

  explicit SourceBuffer(uint64_t capacity_bytes) : memory_(capacity_bytes) {}

  // Replaces what the buffer holds.
  void load(std::vector<Extent> extents);
  Bytes view(const Extent& extent) const override;
  // All that it holds: those extents, widened to whole blocks within their files.
  std::span<const Extent> loaded() const { return runs_; }

 private:
  StreamBuffer memory_;
  std::vector<Extent> runs_;
  std::vector<uint64_t> run_starts_;  // in the buffer
};

// Hashes the bytes of some extents, one after another. Both arguments must outlive it.
class SourceHasher {
 public:
  SourceHasher(const ByteSource& source, std::span<const Extent> extents)
      : source_(source), extents_(extents) {}

  // Hashes up to the end of `part` if that is within the first extent, so that a reader who follows
  // finds the bytes in the cache. Does not change the result.
  void advance_through(const Extent& part);
  Hash finish();

 private:
  const ByteSource& source_;
  std::span<const Extent> extents_;
  uint64_t hashed_bytes_ = 0;  // of the first extent
  Hasher hasher_;
};

}  // namespace kconv
