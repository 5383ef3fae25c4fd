#include "convert/type_totals.h"

#include <algorithm>

namespace kconv {

void TypeTotal::add(uint64_t tensor_weights, uint64_t tensor_bytes) {
  ++tensors;
  weights += tensor_weights;
  size_bytes += tensor_bytes;
}

double TypeTotal::bits_per_weight() const {
  return weights == 0 ? 0 : 8 * static_cast<double>(size_bytes) / static_cast<double>(weights);
}

void TypeTotals::add(std::string_view type, const Shape& shape, uint64_t size_bytes) {
  auto total = std::ranges::find(by_type_, type, &TypeTotal::type);
  if (total == by_type_.end()) total = by_type_.insert(total, {type});
  total->add(element_count(shape), size_bytes);
  all_.add(element_count(shape), size_bytes);
}

std::vector<TypeTotal> TypeTotals::by_type() const {
  std::vector<TypeTotal> sorted = by_type_;
  std::ranges::stable_sort(sorted, std::greater(), &TypeTotal::size_bytes);
  return sorted;
}

}  // namespace kconv
