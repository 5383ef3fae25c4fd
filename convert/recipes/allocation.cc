#include "convert/recipes/allocation.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "quant/error.h"

namespace kconv {
namespace {

bool is_before(const Cost& a, const Cost& b) {
  return std::tie(a.size_bytes, a.loss) < std::tie(b.size_bytes, b.loss);
}

const Cost& smallest_of(const CostOptions& options) {
  return *std::ranges::min_element(options, is_before);
}

// The loss saved for each byte spent.
double gain(const Cost& from, const Cost& to) {
  return (from.loss - to.loss) / static_cast<double>(to.size_bytes - from.size_bytes);
}

CostOptions lower_hull(CostOptions options) {
  std::ranges::sort(options, is_before);
  CostOptions hull;
  for (const Cost& option : options) {
    if (!hull.empty() && option.loss >= hull.back().loss) continue;
    while (hull.size() > 1 &&
           gain(hull[hull.size() - 2], hull.back()) <= gain(hull.back(), option)) {
      hull.pop_back();
    }
    hull.push_back(option);
  }
  return hull;
}

// What a byte is worth where the frontier meets the limit.
double price_at(std::span<const Cost> frontier, uint64_t most_bytes) {
  const auto beyond = std::ranges::upper_bound(frontier, most_bytes, {}, &Cost::size_bytes);
  return beyond == frontier.end() ? 0 : gain(*(beyond - 1), *beyond);
}

// Dynamic programming over the groups. Sizes are exact, and counted above the smallest. Of the
// partial choices whose sizes fall into one bin, only the best at the price of a byte is kept, so
// that small groups are chosen by their gain, and large ones by what really fits.
class Knapsack {
 public:
  Knapsack(size_t group_count, uint64_t room_bytes, double price)
      : room_bytes_(room_bytes),
        bins_(std::clamp<size_t>(2'000'000 / (group_count + 1), 64, 8192)),
        bin_bytes_(room_bytes / bins_ + 1),
        price_(price),
        states_(bins_, kEmpty) {
    states_[0] = {0, 0};
  }

  void add(const CostOptions& options) {
    const uint64_t least = smallest_of(options).size_bytes;
    std::vector<Cost> next(bins_, kEmpty);
    std::vector<Step>& steps = steps_.emplace_back(bins_);
    for (size_t bin = 0; bin < bins_; ++bin) {
      for (size_t i = 0; i < options.size() && !std::isinf(states_[bin].loss); ++i) {
        const Cost sum{states_[bin].size_bytes + options[i].size_bytes - least,
                       states_[bin].loss + options[i].loss};
        const size_t to = sum.size_bytes / bin_bytes_;
        if (sum.size_bytes > room_bytes_ || priced(sum) >= priced(next[to])) continue;
        next[to] = sum;
        steps[to] = {static_cast<uint16_t>(bin), static_cast<uint16_t>(i)};
      }
    }
    states_ = std::move(next);
  }

  std::vector<size_t> best(uint64_t least_bytes) const {
    constexpr double kNearly = 1.02;
    const auto rank = [&](const Cost& state) {
      return state.size_bytes >= least_bytes ? state.loss : state.loss * kNearly;
    };
    size_t bin = std::ranges::min_element(states_, {}, rank) - states_.begin();
    std::vector<size_t> choices(steps_.size());
    for (size_t group = steps_.size(); group-- > 0;) {
      choices[group] = steps_[group][bin].option;
      bin = steps_[group][bin].from;
    }
    return choices;
  }

 private:
  struct Step {
    uint16_t from, option;
  };
  static constexpr Cost kEmpty{0, INFINITY};

  double priced(const Cost& cost) const {
    return cost.loss + price_ * static_cast<double>(cost.size_bytes);
  }

  uint64_t room_bytes_;
  size_t bins_;
  uint64_t bin_bytes_;
  double price_;
  std::vector<Cost> states_;
  std::vector<std::vector<Step>> steps_;  // for each group and bin
};

// Spends what is left of the last bin.
void top_up(std::span<const CostOptions> groups, uint64_t most_bytes,
            std::vector<size_t>& choices) {
  for (size_t group = 0; group < groups.size(); ++group) {
    most_bytes -= groups[group][choices[group]].size_bytes;
  }
  while (true) {
    double saving = 0;
    std::pair<size_t, size_t> best;
    for (size_t group = 0; group < groups.size(); ++group) {
      const Cost& now = groups[group][choices[group]];
      for (size_t i = 0; i < groups[group].size(); ++i) {
        const Cost& other = groups[group][i];
        if (other.size_bytes > now.size_bytes + most_bytes || now.loss - other.loss <= saving) {
          continue;
        }
        saving = now.loss - other.loss;
        best = {group, i};
      }
    }
    if (saving == 0) return;
    const auto [group, option] = best;
    most_bytes =
        most_bytes + groups[group][choices[group]].size_bytes - groups[group][option].size_bytes;
    choices[group] = option;
  }
}

}  // namespace

std::vector<Cost> frontier_of(std::span<const CostOptions> groups) {
  struct Widening {
    double gain;
    Cost change;
  };
  std::vector<Widening> widenings;
  Cost total{0, 0};
  for (const CostOptions& options : groups) {
    const CostOptions hull = lower_hull(options);
    total = {total.size_bytes + hull.back().size_bytes, total.loss + hull.back().loss};
    for (size_t i = 1; i < hull.size(); ++i) {
      widenings.push_back(
          {gain(hull[i - 1], hull[i]),
           {hull[i].size_bytes - hull[i - 1].size_bytes, hull[i - 1].loss - hull[i].loss}});
    }
  }
  // From the wide end, so that small losses are not differences of large ones.
  std::ranges::stable_sort(widenings, {}, &Widening::gain);
  std::vector<Cost> frontier{total};
  for (const Widening& widening : widenings) {
    total = {total.size_bytes - widening.change.size_bytes, total.loss + widening.change.loss};
    frontier.push_back(total);
  }
  std::ranges::reverse(frontier);
  return frontier;
}

std::vector<size_t> allocate(std::span<const CostOptions> groups, uint64_t most_bytes,
                             uint64_t least_bytes) {
  const std::vector<Cost> frontier = frontier_of(groups);
  const uint64_t smallest = frontier.front().size_bytes;
  require(most_bytes >= smallest);
  Knapsack knapsack(groups.size(), std::min(most_bytes, frontier.back().size_bytes) - smallest,
                    price_at(frontier, most_bytes));
  for (const CostOptions& options : groups) knapsack.add(options);
  std::vector<size_t> choices = knapsack.best(least_bytes - std::min(least_bytes, smallest));
  top_up(groups, most_bytes, choices);
  return choices;
}

}  // namespace kconv
