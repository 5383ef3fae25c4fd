#pragma once

#include "runtime/cpu/cpu_weight.h"
#include "runtime/cpu/workers.h"

namespace kconv {

// Chooses the kernel for a weight and its inputs, and shares the rows among the workers.
class Multiplier {
 public:
  Multiplier(Workers& workers, bool is_exact) : workers_(workers), is_exact_(is_exact) {}

  // Head h uses the weight's matrix `first_matrix + h`.
  void multiply(const CpuWeight& weight, size_t first_matrix, View in, View out);

  // As in BackendUsage.
  uint64_t multiplied_bytes() const { return multiplied_bytes_; }
  uint64_t working_bytes() const;

 private:
  void multiply_slice(const CpuWeight& weight, size_t first_matrix, View in, View out);

  Workers& workers_;
  bool is_exact_;
  uint64_t multiplied_bytes_ = 0;
  uint64_t widest_row_ = 0;
};

}  // namespace kconv
