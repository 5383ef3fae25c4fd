#include "convert/recipes/head_importance.h"

#include <algorithm>
#include <cmath>

namespace kconv {
namespace {

Section* find_section(std::span<Section> sections, std::string_view name) {
  const auto found = std::ranges::find(sections, name, &Section::name);
  return found == sections.end() ? nullptr : &*found;
}

// The squares, plus their mean: a norm also has small weights to tame inputs that are large, and a
// tied embedding is still looked up in every column.
std::vector<float> estimate_from(std::vector<float> gains) {
  double largest = 0;
  for (const float gain : gains) largest = std::max<double>(largest, std::abs(gain));
  if (largest == 0) return gains;
  double total = 0;
  for (float& gain : gains) {
    gain = static_cast<float>(gain / largest * (gain / largest));
    total += gain;
  }
  for (float& square : gains) {
    square += static_cast<float>(total / static_cast<double>(gains.size()));
  }
  return gains;
}

}  // namespace

void estimate_head_importance(std::span<Section> sections) {
  Section* head = find_section(sections, "output.weight");
  if (head == nullptr) head = find_section(sections, "token_embd.weight");
  const Section* norm = find_section(sections, "output_norm.weight");
  if (head == nullptr || norm == nullptr || head->importance != nullptr) return;
  if (!head->is_encoded() || !head->codec->weighs_columns() || head->tensor->rows() == 0) return;
  const Tensor& gains = *norm->tensor;
  if (gains.shape() != Shape{head->tensor->columns()} || !gains.yields(kF32)) return;
  head->importance = std::make_shared<Importance>(estimate_from(fetch_values(gains, gains.whole())),
                                                  *head->tensor);
}

}  // namespace kconv
