// Takes one option from each group, for the least loss within a size.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kconv {

struct Cost {
  uint64_t size_bytes;
  double loss;
};

// In any order, and not empty.
using CostOptions = std::vector<Cost>;

// The totals that no blend of choices beats, from the smallest size to the least loss.
std::vector<Cost> frontier_of(std::span<const CostOptions> groups);

// The place of each group's choice. `most_bytes` is at least the smallest total. Of choices that
// are nearly as good, it takes one of at least `least_bytes`.
std::vector<size_t> allocate(std::span<const CostOptions> groups, uint64_t most_bytes,
                             uint64_t least_bytes = 0);

}  // namespace kconv
