#pragma once

#include <vector>

#include "runtime/backend.h"

namespace kconv {

// Stays in its mapped file, in its own encoding, and is decoded a few rows at a time. Vectors, and
// tensors whose rows are not rows in the file, are decoded once and kept.
class CpuWeight final : public DeviceWeight {
 public:
  // `source` must outlive the weight.
  CpuWeight(TensorPtr tensor, const ByteSource& source);

  static const CpuWeight& of(const DeviceWeight& weight) {
    return static_cast<const CpuWeight&>(weight);
  }

  size_t columns() const { return tensor_->columns(); }
  // Of a vector.
  std::span<const float> values() const { return kept_; }
  // Rows count through all of the tensor's matrices. The result may or may not lie in `space`.
  const float* rows(size_t first, size_t count, std::span<float> space) const;

 private:
  void decode(const Tile& tile, std::span<float> out) const;

  TensorPtr tensor_;
  const ByteSource& source_;
  std::vector<float> kept_;
};

}  // namespace kconv
