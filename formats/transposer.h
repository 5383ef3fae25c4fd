// GPTQ, AWQ and gpt-oss store a weight's rows as columns, so any few rows are spread over the whole
// tensor. This presents such a tensor transposed, as a file of its own, and holds a band of it so
// that the real file is read in order and, memory allowing, once.
#pragma once

#include <memory>

#include "formats/safetensors.h"
#include "formats/zero_ranges.h"

namespace kconv {

// Safe to share between threads. What it hands out lives as long as it does.
class Transposer {
 public:
  // What each thread that reads holds, besides the bands.
  static constexpr uint64_t kThreadBytes = 2 * kMiB + kStreamAlignment;
  static constexpr uint64_t kLeastBytes = 12 * kMiB;

  Transposer();
  ~Transposer();

  // Takes `tensor` as a run of matrices with the last two dimensions of `shape`, and gives them
  // transposed, one below another. Its elements have 1, 2 or 4 bytes, and it is not empty.
  const StoredTensor& transposed(const StoredTensor& tensor, const Shape& shape);

  // The memory in which nothing is read twice. 0 if nothing has been transposed.
  uint64_t useful_bytes() const;
  // At least kLeastBytes. Not while a read is under way. A file that is mapped is held whole,
  // besides this.
  void set_memory(uint64_t bytes);
  // Only this sees the real file's bytes in their order. Null to stop. Not while a read is under
  // way.
  void report_to(ZeroRanges* zeros);

 private:
  class View;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kconv
