#include "convert/type_totals.h"

#include <algorithm>

namespace kconv {

void TypeTotal::add(const TypeTotal& other) {
  tensors += other.tensors;
  weights += other.weights;
  size_bytes += other.size_bytes;
}

double TypeTotal::bits_per_weight() const {
  return weights == 0 ? 0 : 8 * static_cast<double>(size_bytes) / static_cast<double>(weights);
}

void TypeTotals::add(const TypeTotal& more) {
  auto total = std::ranges::find(by_type_, more.type, &TypeTotal::type);
  if (total == by_type_.end()) total = by_type_.insert(total, {more.type});
  total->add(more);
  all_.add(more);
}

void TypeTotals::add(std::string_view type, const Shape& shape, uint64_t size_bytes) {
  add(TypeTotal{type, 1, element_count(shape), size_bytes});
}

void TypeTotals::add(const TypeTotals& other) {
  for (const TypeTotal& total : other.by_type_) add(total);
}

std::vector<TypeTotal> TypeTotals::by_type() const {
  std::vector<TypeTotal> sorted = by_type_;
  std::ranges::stable_sort(sorted, std::greater(), &TypeTotal::size_bytes);
  return sorted;
}

}  // namespace kconv
