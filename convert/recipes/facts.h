#pragma once

#include <map>

#include "convert/models/architecture.h"
#include "convert/recipes/mixes.h"

namespace kconv {

// Tells a mix what holds for each tensor, counting as llama-quantize does. Values are numbered
// among the values. Feed-forward tensors are numbered among those of their role, out of the number
// of layers, or by their layer if the model has experts.
class Facts {
 public:
  // `layers` is the number from before any were pruned.
  Facts(const Model& model, uint64_t layers, bool is_calibrated);

  // Ask once, in order, for each tensor that the mix decides. The others take no number.
  uint32_t next(const NamedTensor& named, Role role);

 private:
  uint64_t layers_;
  uint64_t experts_;
  uint64_t values_ = 0;
  uint32_t of_model_ = 0;
  std::map<Role, uint64_t> seen_;
};

}  // namespace kconv
