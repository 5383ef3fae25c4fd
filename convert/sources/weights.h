// A checkpoint's tensors as the model means them, with each packed module as one lazy tensor.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "convert/graph/tensor.h"
#include "formats/checkpoint.h"

namespace kconv {

struct Weight {
  std::string name;
  TensorPtr tensor;            // a row of bytes if the dtype is not one of the three floats
  const StoredTensor* stored;  // the tensor itself or, if it is packed, its codes
  std::string_view encoding;   // a dtype, or the name of the packing
  uint64_t stored_bytes;
  bool is_packed = false;
  const StoredTensor* scales = nullptr;  // if it is packed as expert files are
  // If it is packed: how many weights of a row share a scale, and whether the scales are BF16.
  uint32_t group_weights = 0;
  bool has_bf16_scales = false;
  bool is_adapted = false;     // a matrix that an adapter adds to, or a tensor that it brings
  uint64_t adapter_bytes = 0;  // of the LoRA tensors that add to it
  bool has_quantizers_layout = false;  // experts stored as no plain model loads them

  static Weight plain(const StoredTensor& tensor);
  const Shape& shape() const { return is_numeric() ? tensor->shape() : stored->shape; }
  bool is_numeric() const { return is_packed || stored->dtype->codec != nullptr; }
};

// Source tensors left out of an artifact, counted by the rule that drops them.
struct DroppedTensors {
  std::string rule;
  uint64_t count;
};

void count_dropped(std::vector<DroppedTensors>& dropped, std::string_view rule, uint64_t count = 1);

class Weights {
 public:
  // Refuses an encoding that is not supported, by name. `checkpoint` must outlive this.
  // To finish or verify what version 0.1.0 began, `repacks_as_0_1` leaves out the repacks that it
  // missed. The values are the same either way.
  explicit Weights(const Checkpoint& checkpoint, bool repacks_as_0_1 = false);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  bool repacks_as_0_1() const { return repacks_as_0_1_; }
  // In the order of the files.
  const std::vector<Weight>& all() const { return all_; }
  const Weight* find(std::string_view name) const;
  const std::vector<DroppedTensors>& dropped() const { return dropped_; }
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  const Checkpoint& checkpoint_;
  bool repacks_as_0_1_;
  std::vector<Weight> all_;
  std::vector<uint32_t> by_name_;
  std::vector<DroppedTensors> dropped_;
  std::vector<std::string> notes_;
};

// Whether only its files' names say how it is quantized.
bool is_int8_variant(const Checkpoint& checkpoint);

// Null if the model is not quantized.
const Json& quantization_config(const Json& config);

// The bytes of codes and scales that a module of `weights` weights has, going by the config alone.
// `origin` names the config in errors.
uint64_t packed_module_bytes(const Json& config, const std::string& origin, uint64_t weights);

}  // namespace kconv
