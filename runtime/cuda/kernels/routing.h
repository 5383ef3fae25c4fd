// Tokens to their experts and back.
#pragma once

#include "runtime/cuda/kernels/matrices.h"

namespace kconv::gpu {

// As in RoutedExperts.
struct RoutingRule {
  const float* bias;  // may be null
  unsigned used, groups, used_groups;
  bool normalizes;
  float scale;
  bool is_softmax;
};

struct Route {
  uint32_t expert;
  float weight;
};

// From the router's output, `rule.used` routes for each token.
void choose_experts(Device& device, const RoutingRule& rule, View router_output, Route* routes);

// `own` has a token for each assignment. Each sum is taken in the order of the assignments.
void gather_tokens(const Device& device, const Assignment* assignments, View in, View own);
void add_weighted(const Device& device, const Assignment* assignments, View own, View sum);

}  // namespace kconv::gpu
