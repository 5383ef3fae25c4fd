#pragma once

#include <vector>

#include "runtime/backend.h"

namespace kconv {

struct Route {
  size_t expert;
  float weight;
};

// One token's experts, by the rule stated at RoutedExperts. Ties go to the lower number.
std::vector<Route> choose_experts(const RoutedExperts& experts,
                                  std::span<const float> router_output,
                                  std::span<const float> bias);

}  // namespace kconv
