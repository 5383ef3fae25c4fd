// Judges matrix products by sums in double precision of what the decoders give.
#pragma once

#include <gtest/gtest.h>

#include <cfloat>
#include <random>

#include "runtime/cpu/block_products.h"
#include "tests/support/tensors.h"

namespace kconv {

// Random bytes reach every code, and the extremes that could overflow a sum.
inline std::vector<uint8_t> random_blocks(const Codec& codec, size_t weights,
                                          uint8_t set_bits = 0) {
  std::mt19937 random(codec.gguf_id);
  std::vector<uint8_t> blocks(codec.bytes_for(weights));
  std::vector<float> values(codec.block_weights);
  for (size_t at = 0; at < blocks.size(); at += codec.block_bytes) {
    const MutableBytes block = std::span(blocks).subspan(at, codec.block_bytes);
    do {
      for (uint8_t& byte : block) byte = random() | set_bits;
      codec.decode(block, values);
    } while (find_beyond(values, 1e9F));
  }
  return blocks;
}

// Allows for rounding in proportion to the largest weight around each term, since a block's codes
// and its offset are summed apart.
inline void expect_products(std::span<const float> inputs, std::span<const float> rows,
                            size_t width, std::span<const float> found, size_t stride,
                            double tolerance = 1e-6) {
  for (size_t i = 0; i < inputs.size() / width; ++i) {
    for (size_t j = 0; j < rows.size() / width; ++j) {
      double sum = 0;
      double size = 0;
      double peak = 0;
      for (const float *x = &inputs[i * width], *w = &rows[j * width], *end = x + width; x != end;
           ++x, ++w) {
        sum += double{*x} * *w;
        size += std::abs(*x);
        peak = std::max<double>(peak, std::abs(*w));
      }
      ASSERT_NEAR(found[i * stride + j], sum, tolerance * size * peak + FLT_MIN)
          << "input " << i << ", row " << j;
    }
  }
}

struct RoundedInputs {
  explicit RoundedInputs(std::span<const float> exact) : runs(exact.size() / RoundedRun::kSize) {
    round_inputs(exact.data(), runs);
    for (const RoundedRun& run : runs) {
      for (const int8_t code : run.codes) values.push_back(static_cast<float>(code) * run.scale);
    }
  }

  std::vector<RoundedRun> runs;
  std::vector<float> values;
};

}  // namespace kconv
