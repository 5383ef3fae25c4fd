#include "convert/models/yarn.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kconv {

std::vector<float> Yarn::divisors(size_t dimensions, double base) const {
  const auto size = static_cast<double>(dimensions);
  const auto pair_turning = [&](double turns) {
    return size * std::log(original_context / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(base));
  };
  const double first = pair_turning(beta_fast);
  const double last = pair_turning(beta_slow);
  const double low = std::max(truncates ? std::floor(first) : first, 0.0);
  const double high = std::min(truncates ? std::ceil(last) : last, size - 1);
  std::vector<float> result(dimensions / 2);
  for (size_t pair = 0; pair < result.size(); ++pair) {
    const double slowed =
        std::clamp((static_cast<double>(pair) - low) / std::max(high - low, 0.001), 0.0, 1.0);
    result[pair] = static_cast<float>(1 / (slowed / factor + 1 - slowed));
  }
  return result;
}

double yarn_magnitude(double factor, double strength) {
  return 1 + 0.1 * strength * std::log(std::max(factor, 1.0));
}

}  // namespace kconv
