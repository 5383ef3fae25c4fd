#pragma once

#include <vector>

#include "quant/bytes.h"

namespace kconv {

// Picks one from each of `wanted` equal stretches of `count` things, or all if `wanted` is 0. Its
// place in the stretch varies, so that a period in the list cannot hide one kind of tensor.
inline std::vector<bool> choose_sample(size_t count, size_t wanted) {
  const bool takes_all = wanted == 0 || wanted >= count;
  std::vector<bool> chosen(count, takes_all);
  for (uint64_t i = 0; !takes_all && i < wanted; ++i) {
    const uint64_t start = i * count / wanted;
    chosen[start + (i * 0x9E3779B97F4A7C15 >> 32) % ((i + 1) * count / wanted - start)] = true;
  }
  return chosen;
}

}  // namespace kconv
