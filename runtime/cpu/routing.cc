#include "runtime/cpu/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/cpu/kernels.h"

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
  const size_t count = router_output.size();
  std::vector<float> scores(router_output.begin(), router_output.end());
  if (experts.is_softmax) {
    softmax(scores, 1);
  } else {
    for (float& score : scores) score = sigmoid(score);
  }
  std::vector<float> biased = scores;
  for (size_t i = 0; i < bias.size(); ++i) biased[i] += bias[i];

  const size_t group_size = count / experts.groups;
  std::vector<float> group_scores(experts.groups);
  for (size_t group = 0; group < experts.groups; ++group) {
    const std::span members = std::span(biased).subspan(group * group_size, group_size);
    for (const size_t best : largest(members, bias.empty() ? 1 : 2)) {
      group_scores[group] += members[best];
    }
  }
  std::vector<float> eligible(count, -INFINITY);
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
