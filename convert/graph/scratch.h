#pragma once

#include <span>
#include <vector>

#include "quant/bytes.h"

namespace kconv {

// Working memory with unspecified contents, borrowed from the calling thread's pool. The allocator
// would hand blocks of this size back to the kernel between uses. It starts on a cache line.
class Scratch {
 public:
  explicit Scratch(size_t float_count) {
    if (!pool().empty()) {
      storage_ = std::move(pool().back());
      pool().pop_back();
    }
    if (storage_.size() < float_count + kLineFloats) {
      storage_ = std::vector<float>(float_count + kLineFloats);
    }
    const auto address = reinterpret_cast<uintptr_t>(storage_.data());
    floats_ = {&storage_[-address / sizeof(float) % kLineFloats], float_count};
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { pool().push_back(std::move(storage_)); }

  std::span<float> floats() const { return floats_; }
  MutableBytes bytes() const { return writable_bytes(floats_); }

 private:
  static constexpr size_t kLineFloats = 16;

  static std::vector<std::vector<float>>& pool() {
    thread_local std::vector<std::vector<float>> spare;
    return spare;
  }

  std::vector<float> storage_;
  std::span<float> floats_;
};

}  // namespace kconv
