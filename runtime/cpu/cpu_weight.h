#pragma once

#include <vector>

#include "convert/graph/scratch.h"
#include "runtime/backend.h"
#include "runtime/cpu/float_products.h"

namespace kconv {

// Stays in its file, in its own encoding, and is read a few rows at a time. Rows count through all
// of the tensor's matrices. Safe to share between threads.
class CpuWeight final : public DeviceWeight {
 public:
  // `source` must outlive the weight. If it is null, each read goes to the file.
  CpuWeight(std::string name, TensorPtr tensor, const ByteSource* source);

  static const CpuWeight& of(const DeviceWeight& weight) {
    return static_cast<const CpuWeight&>(weight);
  }

  const std::string& name() const { return name_; }
  const Tensor& tensor() const { return *tensor_; }
  // What stored_rows() gives.
  const Codec& codec() const { return is_kept() ? kF32 : codec_; }

  // Whether a row costs many times its own size to read, as in a transposed matrix.
  bool has_scattered_rows() const { return has_scattered_rows_; }
  // Decodes all of it, and holds the result.
  void keep();
  bool is_kept() const { return !kept_.empty(); }
  std::span<const float> values() const { return kept_; }

  void read(const Tile& tile, const Codec& codec, MutableBytes out) const;
  // These two use `space` unless the rows are already in memory in that form.
  Vectors float_rows(size_t first, size_t count, std::optional<Scratch>& space) const;
  StoredRows stored_rows(size_t first, size_t count, std::optional<Scratch>& space) const;
  // Asks the disk for rows that would otherwise be waited for.
  void prefetch(size_t first, size_t count) const;

 private:
  std::string name_;
  TensorPtr tensor_;
  const ByteSource* source_;
  const Codec& codec_;
  bool has_scattered_rows_ = false;
  Bytes in_place_;  // empty unless the source holds the rows as they are used
  std::vector<float> kept_;
};

}  // namespace kconv
