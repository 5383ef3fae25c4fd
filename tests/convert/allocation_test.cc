#include "convert/recipes/allocation.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace kconv {
namespace {

// Groups whose sizes differ a thousandfold, as experts and attention do.
std::vector<CostOptions> random_groups(std::mt19937& random, size_t count) {
  std::uniform_real_distribution<double> even(0, 1);
  std::vector<CostOptions> groups(count);
  for (CostOptions& options : groups) {
    const double weights = 1000 * std::pow(1000, even(random));
    const double stake = even(random);
    for (const double bits : {4.5, 2.0, 3.4, 6.5}) {
      options.push_back({static_cast<uint64_t>(weights * bits),
                         stake * (0.5 + even(random)) * std::pow(4, -bits)});
    }
  }
  return groups;
}

double least_loss(std::span<const CostOptions> groups, uint64_t most_bytes) {
  double least = groups.empty() ? 0 : INFINITY;
  for (const Cost& option : groups.empty() ? CostOptions() : groups.front()) {
    if (option.size_bytes > most_bytes) continue;
    least = std::min(least,
                     option.loss + least_loss(groups.subspan(1), most_bytes - option.size_bytes));
  }
  return least;
}

Cost total_of(std::span<const CostOptions> groups, std::span<const size_t> choices) {
  Cost total{0, 0};
  for (size_t i = 0; i < groups.size(); ++i) {
    total.size_bytes += groups[i][choices[i]].size_bytes;
    total.loss += groups[i][choices[i]].loss;
  }
  return total;
}

TEST(Allocation, FitsAndIsNearlyAsGoodAsTryingEverything) {
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const std::vector<CostOptions> groups = random_groups(random, 6);
    const std::vector<Cost> frontier = frontier_of(groups);
    const uint64_t most_bytes = frontier.front().size_bytes * (20 + 2 * round) / 20;
    const Cost total = total_of(groups, allocate(groups, most_bytes));
    EXPECT_LE(total.size_bytes, most_bytes);
    EXPECT_LE(total.loss, 1.01 * least_loss(groups, most_bytes)) << round;
  }
}

TEST(Allocation, NoChoiceBeatsAPointOfTheFrontier) {
  std::mt19937 random(2);
  const std::vector<CostOptions> groups = random_groups(random, 5);
  for (const Cost& point : frontier_of(groups)) {
    EXPECT_NEAR(point.loss / least_loss(groups, point.size_bytes), 1, 1e-9);
  }
}

TEST(Allocation, FillsTheRoomOfManyGroups) {
  std::mt19937 random(3);
  const std::vector<CostOptions> groups = random_groups(random, 300);
  const std::vector<Cost> frontier = frontier_of(groups);
  const Cost& point = frontier[frontier.size() * 3 / 4];
  const Cost total = total_of(groups, allocate(groups, point.size_bytes));
  EXPECT_LE(total.size_bytes, point.size_bytes);
  EXPECT_GT(total.size_bytes, point.size_bytes / 100 * 99);
  EXPECT_LT(total.loss, 1.005 * point.loss);
}

}  // namespace
}  // namespace kconv
