#include "convert/tiny_weights.h"

#include <algorithm>
#include <cmath>

#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Reads no further than the first weight that is large enough, which is nearly always at the start.
bool has_only_tiny_weights(const Tensor& tensor, const Codec& codec) {
  constexpr uint64_t kSampledRows = 8;
  // A scale then has under three bits. Types with two levels of scales make up for the first.
  const float least = std::min(8 * codec.least_range(), 1.2e-4F);
  if (least == 0) return false;
  float largest = 0;
  for (uint64_t row = 0; row < tensor.rows() && largest < least;
       row += divide_up(tensor.rows(), kSampledRows)) {
    for (const float value :
         fetch_values(tensor, {row, 1, 0, std::min<uint64_t>(tensor.columns(), 256)})) {
      largest = std::max(largest, std::abs(value));
    }
  }
  return largest > 0 && largest < least;
}

}  // namespace

void warn_of_tiny_weights(Plan& plan) {
  if (plan.source.has_consumed()) return;
  for (const Section& section : plan.sections) {
    // One expert stands for its layer.
    const bool is_skipped =
        contains(section.name, ".experts.") && !contains(section.name, ".experts.0.");
    if (!section.is_tensor || !section.is_encoded() || section.tensor->rows() < 2 || is_skipped)
      continue;
    try {
      if (!has_only_tiny_weights(*section.tensor, *section.codec)) continue;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
      continue;  // the job finds the damage, and knows whether the download is to blame
    }
    plan.warnings.push_back(fmt::format(
        "{} has weights too small for {}, which will lose much of them; choose BF16 for it",
        section.tensor->origin(0), section.codec->name));
    return;
  }
}

}  // namespace kconv
