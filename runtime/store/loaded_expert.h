#pragma once

#include "convert/graph/tensor.h"
#include "formats/io/stream_buffer.h"
#include "formats/spine.h"

namespace kconv {

// Room for one expert file, and its three matrices as tensors that read from there.
class LoadedExpert final : public ByteSource {
 public:
  explicit LoadedExpert(const Spine& spine);

  // Says whose bytes are about to be put here. Errors in the weights name `path`.
  void assign(ExpertId id, std::string path);
  MutableBytes image() const { return memory_.bytes(); }

  ExpertId id() const { return id_; }
  const TensorPtr& gate() const { return matrices_[0]; }
  const TensorPtr& down() const { return matrices_[1]; }
  const TensorPtr& up() const { return matrices_[2]; }
  Bytes view(const Extent& extent) const override {
    return image().subspan(extent.offset_bytes, extent.size_bytes);
  }

 private:
  StreamBuffer memory_;
  ExpertId id_{};
  InputFile origin_{};
  std::array<StoredTensor, 6> planes_;
  std::array<TensorPtr, 3> matrices_;
};

}  // namespace kconv
