// Products of weights, in their blocks, with inputs that were rounded to 8 bits. They differ from
// the F32 products of the rounded inputs by ordinary rounding error.
#pragma once

#include "runtime/cpu/float_products.h"

namespace kconv {

// Consecutive inputs, as codes * scale. Inputs that are not finite make the sums NaN.
struct RoundedRun {
  static constexpr size_t kSize = 32;

  std::array<int8_t, kSize> codes;
  float scale;
  float sum;
  std::array<float, 2> half_sums;
};

void round_inputs(const float* inputs, std::span<RoundedRun> runs);

// out[i][j] = input i . rows[j], whatever else is in the batch. Each input's runs follow the last
// one's.
using BlockProduct = void (*)(const RoundedRun* inputs, size_t input_count, const StoredRows& rows,
                              Outputs out);

// Null for floats, and on a CPU that has no such kernels.
BlockProduct find_block_product(const Codec& codec);

}  // namespace kconv
