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
  // Of the extents' bytes, one after another.
  Hash hash(std::span<const Extent> extents) const;

 private:
  StreamBuffer memory_;
  std::vector<Extent> runs_;
  std::vector<uint64_t> run_starts_;  // in the buffer
};

}  // namespace kconv
