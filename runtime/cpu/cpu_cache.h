#pragma once

#include "runtime/backend.h"

namespace kconv {

// Each head's vectors lie together, in the order of the tokens, in any type that has an encoder.
class CpuCache final : public DeviceCache {
 public:
  // `memory` has room for `tokens` of every head.
  CpuCache(const Codec& codec, size_t tokens, size_t heads, size_t width,
           std::shared_ptr<void> memory)
      : codec_(codec), tokens_(tokens), heads_(heads), width_(width), memory_(std::move(memory)) {}

  static const CpuCache& of(const DeviceCache& cache) {
    return static_cast<const CpuCache&>(cache);
  }

  size_t heads() const { return heads_; }
  size_t width() const { return width_; }

  // False if a value is not finite or is too large for the type, and then the vector is zeros.
  bool write(size_t head, size_t position, std::span<const float> vector) {
    const MutableBytes to = bytes(head, position, 1);
    if (find_beyond(vector, codec_.limit)) {
      std::ranges::fill(to, 0);
      return false;
    }
    codec_.encode(vector, to);
    return true;
  }
  void read(size_t head, size_t first, size_t count, float* out) const {
    codec_.decode(bytes(head, first, count), {out, count * width_});
  }

 private:
  MutableBytes bytes(size_t head, size_t first, size_t count) const {
    return {
        static_cast<uint8_t*>(memory_.get()) + codec_.bytes_for((head * tokens_ + first) * width_),
        codec_.bytes_for(count * width_)};
  }

  const Codec& codec_;
  size_t tokens_, heads_, width_;
  std::shared_ptr<void> memory_;
};

}  // namespace kconv
