// Compares tensors with the source's by their values.
#pragma once

#include "verify/tolerance.h"
#include "verify/verify.h"

namespace kconv {

struct TensorPair {
  std::string name;
  std::string path;  // of the file that holds `found`
  TensorPtr found;
  TensorPtr expected;
  Tolerance tolerance;
};

// Reports each tensor that has another shape, or that is further from the source than its type
// explains. Tensors of integers must be equal.
void compare_values(std::vector<TensorPair> pairs, const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
