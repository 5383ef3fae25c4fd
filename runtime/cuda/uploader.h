#pragma once

#include <array>
#include <functional>

#include "quant/bytes.h"
#include "runtime/cuda/device.h"

namespace kconv::gpu {

// Copies to the device through a ring of pinned buffers, so that the host fills one while others
// are on their way.
class Uploader {
 public:
  // Writes the items from `first` that fit exactly into the span.
  using Fill = std::function<void(uint64_t first, MutableBytes out)>;

  Uploader(cudaStream_t stream, uint64_t buffer_bytes)
      : stream_(stream), buffer_bytes_(buffer_bytes) {}
  ~Uploader();

  // No item is split between buffers.
  void send(uint64_t count, uint64_t item_bytes, const Fill& fill, void* to);
  void send(Bytes from, void* to);

  uint64_t most_pinned_bytes() const { return stages_.size() * buffer_bytes_; }

 private:
  struct Stage {
    void* memory = nullptr;
    uint64_t size_bytes = 0;
    Event copied;
  };

  Stage& next_stage(uint64_t size_bytes);

  cudaStream_t stream_;
  uint64_t buffer_bytes_;
  std::array<Stage, 4> stages_;
  size_t turn_ = 0;
};

}  // namespace kconv::gpu
