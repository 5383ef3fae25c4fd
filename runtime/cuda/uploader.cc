#include "runtime/cuda/uploader.h"

#include <algorithm>
#include <utility>

#include "quant/error.h"

namespace kconv::gpu {

Uploader::~Uploader() {
  check_later(cudaStreamSynchronize(stream_));
  for (const Stage& stage : stages_) check_later(cudaFreeHost(stage.memory));
}

Uploader::Stage& Uploader::next_stage(uint64_t size_bytes) {
  Stage& stage = stages_[turn_++ % stages_.size()];
  check(cudaEventSynchronize(stage.copied), "copy to the GPU");
  if (stage.size_bytes >= size_bytes) return stage;
  stage.size_bytes = 0;
  check(cudaFreeHost(std::exchange(stage.memory, nullptr)), "unpin host memory");
  buffer_bytes_ = std::max(buffer_bytes_, size_bytes);
  if (const cudaError_t status = cudaMallocHost(&stage.memory, buffer_bytes_);
      status != cudaSuccess) {
    stage.memory = nullptr;
    fail_resource("cuda: failed to pin {} bytes of host memory: {}; free some, or use --device cpu",
                  buffer_bytes_, cudaGetErrorString(status));
  }
  stage.size_bytes = buffer_bytes_;
  return stage;
}

void Uploader::send(uint64_t count, uint64_t item_bytes, const Fill& fill, void* to) {
  const uint64_t step = std::max<uint64_t>(buffer_bytes_ / item_bytes, 1);
  for (uint64_t first = 0; first < count; first += step) {
    const uint64_t size_bytes = std::min(step, count - first) * item_bytes;
    const Stage& stage = next_stage(size_bytes);
    fill(first, {static_cast<uint8_t*>(stage.memory), size_bytes});
    check(cudaMemcpyAsync(static_cast<uint8_t*>(to) + first * item_bytes, stage.memory, size_bytes,
                          cudaMemcpyHostToDevice, stream_),
          "copy to the GPU");
    check(cudaEventRecord(stage.copied, stream_), "copy to the GPU");
  }
}

void Uploader::send(Bytes from, void* to) {
  send(
      from.size(), 1,
      [&](uint64_t first, MutableBytes out) {
        std::ranges::copy(from.subspan(first, out.size()), out.begin());
      },
      to);
}

}  // namespace kconv::gpu
