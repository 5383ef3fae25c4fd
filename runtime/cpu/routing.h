#pragma once

#include <vector>

#include "runtime/backend.h"

namespace kconv {

struct Route {
  size_t expert;
  float weight;
};

// The indices of the `count` largest values. Ties go to the lower index, and NaN counts as the
// smallest value, so that the order is total.
std::vector<size_t> largest(std::span<const float> values, size_t count);

// One token's experts, by the rule stated at RoutedExperts. `bias` is empty if there is none.
std::vector<Route> choose_experts(const RoutedExperts& experts,
                                  std::span<const float> router_output,
                                  std::span<const float> bias);

}  // namespace kconv
