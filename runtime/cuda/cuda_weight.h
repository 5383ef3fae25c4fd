#pragma once

#include <deque>

#include "runtime/cpu/cpu_weight.h"
#include "runtime/cuda/weight_cache.h"

namespace kconv::gpu {

// Some heads' whole matrices, or some rows of one's.
struct Piece {
  size_t first_head, heads, first_row, rows;
};

// A weight stays in its file. What the device has of it is made on first use, so that an embedding,
// of which only a few rows are ever read, takes no room there.
class CudaWeight final : public DeviceWeight {
 public:
  struct Part {
    explicit Part(Piece own) : piece(own) {}

    Piece piece;
    WeightCache::Slot slot;
  };

  CudaWeight(std::string name, TensorPtr tensor, const ByteSource* source)
      : host(std::move(name), std::move(tensor), source) {}

  static const CudaWeight& of(const DeviceWeight& weight) {
    return static_cast<const CudaWeight&>(weight);
  }

  uint64_t row_bytes() const { return host.codec().bytes_for(host.tensor().columns()); }

  CpuWeight host;
  mutable std::shared_ptr<float> values;  // of a weight that is not multiplied, as F32
  mutable std::deque<Part> parts;         // of one that is
  mutable bool is_resident = false;
  // A router has the places of its layer's experts, since a store's are no weights.
  mutable std::deque<WeightCache::Slot> experts;
};

}  // namespace kconv::gpu
