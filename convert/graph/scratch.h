#pragma once

#include <span>
#include <vector>

#include "quant/bytes.h"

namespace kconv {

// Working memory with unspecified contents, borrowed from the calling thread's pool. The allocator
// would hand blocks of this size back to the kernel between uses.
class Scratch {
 public:
  explicit Scratch(size_t float_count) {
    if (!pool().empty()) {
      storage_ = std::move(pool().back());
      pool().pop_back();
    }
    if (storage_.size() < float_count) storage_ = std::vector<float>(float_count);
    floats_ = {storage_.data(), float_count};
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { pool().push_back(std::move(storage_)); }

  std::span<float> floats() const { return floats_; }
  MutableBytes bytes() const { return writable_bytes(floats_); }

 private:
  static std::vector<std::vector<float>>& pool() {
    thread_local std::vector<std::vector<float>> spare;
    return spare;
  }

  std::vector<float> storage_;
  std::span<float> floats_;
};

}  // namespace kconv
