// YaRN (arXiv:2309.00071), which stretches RoPE to `factor` times its original context.
#pragma once

#include <cstddef>
#include <vector>

namespace kconv {

struct Yarn {
  double factor;
  double original_context;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncates = true;

  bool operator==(const Yarn&) const = default;

  // What each pair's frequency is divided by: 1 for those that turn often within the original
  // context, `factor` for those that turn seldom, and a blend for the ones between.
  std::vector<float> divisors(size_t dimensions, double base) const;
};

// What the rotated values are usually multiplied by.
double yarn_magnitude(double factor, double strength = 1);

}  // namespace kconv
