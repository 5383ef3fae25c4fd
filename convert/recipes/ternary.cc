#include "convert/recipes/ternary.h"

#include <algorithm>
#include <cmath>

namespace kconv {
namespace {

constexpr uint64_t kBlockWeights = 256;
constexpr uint64_t kSamples = 4;
// Of a block's largest magnitude. It allows for a ternary model that has been through another type.
constexpr float kTolerance = 0.02F;

bool is_ternary(std::span<const float> block) {
  float peak = 0;
  for (const float weight : block) peak = std::max(peak, std::abs(weight));
  return std::ranges::all_of(block, [&](float weight) {
    return std::min(std::abs(weight), peak - std::abs(weight)) <= kTolerance * peak;
  });
}

bool samples_are_ternary(const Tensor& tensor) {
  for (uint64_t sample = 0; sample < kSamples; ++sample) {
    // Off the simple fractions, where experts and heads begin.
    const auto place_in = [&](uint64_t count) { return count * (250 * sample + 113) / 1009; };
    const Tile tile{place_in(tensor.rows()), 1,
                    round_down(place_in(tensor.columns()), kBlockWeights), kBlockWeights};
    if (!is_ternary(fetch_values(tensor, tile))) return false;
  }
  return true;
}

}  // namespace

std::optional<std::string> ternary_warning(std::span<const Section> sections) {
  const Section* first = nullptr;
  uint64_t sampled = 0;
  uint64_t failed = 0;
  for (const Section& section : sections) {
    if ((*section.codec != kTQ1_0 && *section.codec != kTQ2_0) || !section.is_encoded()) continue;
    ++sampled;
    if (samples_are_ternary(*section.tensor)) continue;
    if (failed++ == 0) first = &section;
  }
  if (first == nullptr) return std::nullopt;
  return fmt::format(
      "{} is for models that were trained with ternary weights, but {} of its {} tensors here have "
      "others, such as {}, and will lose much of what they hold; IQ1_M and IQ2_XXS are of like "
      "size, and made for such weights",
      first->codec->name, failed, sampled, first->name);
}

}  // namespace kconv
