#include "runtime/cpu/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kconv {

std::vector<size_t> largest(std::span<const float> values, size_t count) {
  const auto rank = [&](size_t i) {
    return std::pair(std::isnan(values[i]) ? INFINITY : -values[i], i);
  };
  std::vector<size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  count = std::min(count, order.size());
  std::ranges::partial_sort(order, order.begin() + static_cast<ptrdiff_t>(count), {}, rank);
  order.resize(count);
  return order;
}

std::vector<Route> choose_experts(const RoutedExperts& experts,
                                  std::span<const float> router_output,
                                  std::span<const float> bias) {
  std::vector<float> scores(bias.size());
  std::vector<float> biased(bias.size());
  for (size_t i = 0; i < bias.size(); ++i) {
    scores[i] = 1 / (1 + std::exp(-router_output[i]));
    biased[i] = scores[i] + bias[i];
  }

  const size_t group_size = bias.size() / experts.groups;
  std::vector<float> group_scores(experts.groups);
  for (size_t group = 0; group < experts.groups; ++group) {
    const std::span members = std::span(biased).subspan(group * group_size, group_size);
    for (const size_t best : largest(members, 2)) group_scores[group] += members[best];
  }
  std::vector<float> eligible(bias.size(), -INFINITY);
  for (const size_t group : largest(group_scores, experts.used_groups)) {
    std::copy_n(&biased[group * group_size], group_size, &eligible[group * group_size]);
  }

  std::vector<Route> routes;
  float total = 1e-20F;
  for (const size_t expert : largest(eligible, experts.used)) {
    routes.push_back({expert, scores[expert] * experts.scale});
    total += scores[expert];
  }
  for (Route& route : routes) route.weight /= experts.normalizes ? total : 1;
  return routes;
}

}  // namespace kconv
