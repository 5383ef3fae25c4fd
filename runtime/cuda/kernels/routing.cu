#include "runtime/cuda/kernels/routing.h"

#include "runtime/cuda/kernels/arithmetic.cuh"

namespace kconv::gpu {
namespace {

// The warp's highest `rank(i)` that is below `ceiling`.
template <class RankOf>
KCONV_DEVICE Rank next_best(unsigned count, Rank ceiling, const RankOf& rank) {
  Rank best = 0;
  for (unsigned i = lane(); i < count; i += kWarp) {
    const Rank own = rank(i);
    if (own < ceiling && own > best) best = own;
  }
  return warp_max(best);
}

struct Softmax {
  float peak, total;
};

KCONV_DEVICE Softmax softmax_of(const float* values, unsigned count) {
  float peak = -INFINITY;
  for (unsigned i = lane(); i < count; i += kWarp) peak = fmaxf(peak, values[i]);
  peak = warp_max(peak);
  float total = 0;
  for (unsigned i = lane(); i < count; i += kWarp) total += expf(values[i] - peak);
  return {peak, warp_sum(total)};
}

// A warp takes a token.
__global__ void choose_experts_kernel(RoutingRule rule, View router_output, Rank* all_group_ranks,
                                      Route* all_routes) {
  const size_t token = warp_in_grid();
  if (token >= router_output.tokens) return;
  const auto count = static_cast<unsigned>(router_output.width);
  const unsigned group_size = count / rule.groups;
  const float* outputs = router_output.at(token);
  const Softmax softmax = rule.is_softmax ? softmax_of(outputs, count) : Softmax{};
  const auto score = [&](unsigned expert) {
    return rule.is_softmax ? expf(outputs[expert] - softmax.peak) / softmax.total
                           : sigmoid(outputs[expert]);
  };
  const auto biased = [&](unsigned expert) {
    return score(expert) + (rule.bias != nullptr ? rule.bias[expert] : 0);
  };
  const unsigned counted_members = std::min(rule.bias != nullptr ? 2U : 1U, group_size);

  Rank* group_ranks = all_group_ranks + token * rule.groups;
  for (unsigned group = 0; group < rule.groups; ++group) {
    const unsigned first = group * group_size;
    float sum = 0;
    Rank member = ~Rank{0};
    for (unsigned taken = 0; taken < counted_members; ++taken) {
      member =
          next_best(group_size, member, [&](unsigned i) { return rank_of(biased(first + i), i); });
      sum += biased(first + index_of(member));
    }
    if (lane() == 0) group_ranks[group] = rank_of(sum, group);
  }
  __syncwarp();
  Rank last_group = ~Rank{0};
  for (unsigned taken = 0; taken < rule.used_groups; ++taken) {
    last_group =
        next_best(rule.groups, last_group, [&](unsigned group) { return group_ranks[group]; });
  }

  Route* routes = all_routes + token * rule.used;
  float total = 1e-20F;
  Rank last = ~Rank{0};
  for (unsigned taken = 0; taken < rule.used; ++taken) {
    last = next_best(count, last, [&](unsigned expert) {
      return rank_of(group_ranks[expert / group_size] >= last_group ? biased(expert) : -INFINITY,
                     expert);
    });
    total += score(index_of(last));
    if (lane() == 0) routes[taken] = {index_of(last), score(index_of(last)) * rule.scale};
  }
  for (unsigned taken = 0; lane() == 0 && rule.normalizes && taken < rule.used; ++taken) {
    routes[taken].weight /= total;
  }
}

// Each value of the sum belongs to one thread, by its column and its token's remainder.
__global__ void add_weighted_kernel(const Assignment* assignments, View own, View sum) {
  const size_t k = thread_in_grid();
  for (size_t i = 0; k < sum.width && i < own.tokens; ++i) {
    const Assignment assignment = assignments[i];
    if (assignment.token % gridDim.y != blockIdx.y) continue;
    float& to = sum.at(assignment.token)[k];
    to = fmaf(assignment.weight, own.at(i)[k], to);
  }
}

}  // namespace

void choose_experts(Device& device, const RoutingRule& rule, View router_output, Route* routes) {
  const std::shared_ptr<Rank> ranks = device.allocate<Rank>(router_output.tokens * rule.groups);
  launch(device, {divide_up(router_output.tokens, kBlockWarps)}, choose_experts_kernel, rule,
         router_output, ranks.get(), routes);
}

void gather_tokens(const Device& device, const Assignment* assignments, View in, View own) {
  for_each_value(device, own, [=] __device__(unsigned i, size_t k) {
    own.at(i)[k] = in.at(assignments[i].token)[k];
  });
}

void add_weighted(const Device& device, const Assignment* assignments, View own, View sum) {
  constexpr size_t kMostShares = 32;
  launch(device,
         {divide_up(sum.width, kBlockThreads), std::min({own.tokens, sum.tokens, kMostShares})},
         add_weighted_kernel, assignments, own, sum);
}

}  // namespace kconv::gpu
