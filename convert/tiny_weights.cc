#include "convert/tiny_weights.h"

#include <algorithm>
#include <cmath>

#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint64_t kSamples = 8;  // of a matrix's rows, and of a layer's experts

// Reads no further than the first weight that is large enough, which is nearly always at the start.
bool has_only_tiny_weights(const Section& section, const Tile& matrix) {
  // A scale then has under three bits. Types with two levels of scales make up for the first.
  const float least = std::min(8 * section.codec->least_range(), 1.2e-4F);
  float largest = 0;
  try {
    for (uint64_t row = matrix.first_row; row < matrix.end_row() && largest < least;
         row += divide_up(matrix.row_count, kSamples)) {
      const Tile start{row, 1, 0, std::min<uint64_t>(matrix.column_count, 256)};
      for (const float value : fetch_values(*section.tensor, start)) {
        largest = std::max(largest, std::abs(value));
      }
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return false;  // the job finds the damage, and knows whether the download is to blame
  }
  return largest > 0 && largest < least;
}

// The same for one projection of all of a layer's experts.
std::string without_expert_number(std::string name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.find(kExperts);
  if (at == std::string::npos) return name;
  const size_t start = at + kExperts.size();
  return name.erase(start, name.find_first_not_of("0123456789", start) - start);
}

}  // namespace

// Trained models have idle experts with such weights, so most of a layer's must have them.
void warn_of_tiny_weights(Plan& plan, std::string_view remedy) {
  if (plan.source.has_consumed()) return;
  struct Tally {
    uint64_t sampled = 0;
    std::vector<const Section*> tiny;
  };
  std::map<std::string, Tally> tallies;
  for (const Section& section : plan.sections) {
    const Tensor& tensor = *section.tensor;
    if (!section.is_tensor || !section.is_encoded() || tensor.rows() < 2) continue;
    Tally& tally = tallies[without_expert_number(section.name)];
    const uint64_t rows = tensor.shape().size() == 3 ? tensor.shape()[1] : tensor.rows();
    for (uint64_t row = 0; row < tensor.rows() && tally.sampled < kSamples; row += rows) {
      ++tally.sampled;
      if (has_only_tiny_weights(section, tensor.whole().with_rows(row, rows))) {
        tally.tiny.push_back(&section);
      }
    }
  }
  for (const auto& [name, tally] : tallies) {
    if (2 * tally.tiny.size() <= tally.sampled) continue;
    const Section& section = *tally.tiny.front();
    plan.warnings.push_back(
        fmt::format("{} has weights too small for {}, which will lose much of them; {}",
                    section.tensor->origin(0), section.codec->name, remedy));
    return;
  }
}

}  // namespace kconv
