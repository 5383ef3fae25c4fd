// What each source encoding provides. The table is in weights.cc.
#pragma once

#include "convert/sources/weights.h"

namespace kconv {

// The tensors of a checkpoint, as an encoding sorts them. Those left unclaimed are plain.
class Claims {
 public:
  explicit Claims(const Checkpoint& source)
      : checkpoint(source), is_claimed_(source.tensors().size()) {}

  void claim(const StoredTensor& tensor) { is_claimed_[index_of(tensor)] = true; }
  bool is_claimed(const StoredTensor& tensor) const { return is_claimed_[index_of(tensor)]; }

  const Checkpoint& checkpoint;
  std::vector<Weight> packed;
  std::vector<DroppedTensors> dropped;

 private:
  size_t index_of(const StoredTensor& tensor) const {
    return &tensor - checkpoint.tensors().data();
  }

  std::vector<bool> is_claimed_;
};

// In both functions `settings` is the quantization_config, and `origin` names its file.
struct SourceEncoding {
  std::string_view quant_method;
  void (*claim)(const Json& settings, const std::string& origin, Claims& claims);
  uint64_t (*module_bytes)(const Json& settings, const std::string& origin, const Codec& model_type,
                           uint64_t weights);
};

extern const SourceEncoding kCompressedTensors;

}  // namespace kconv
