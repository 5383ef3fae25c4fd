#pragma once

#include <string_view>
#include <vector>

#include "formats/shape.h"

namespace kconv {

struct TypeTotal {
  std::string_view type;
  uint64_t tensors = 0;
  uint64_t weights = 0;
  uint64_t size_bytes = 0;

  void add(const TypeTotal& other);
  double bits_per_weight() const;
};

class TypeTotals {
 public:
  void add(std::string_view type, const Shape& shape, uint64_t size_bytes);
  void add(const TypeTotals& other);
  // Largest first.
  std::vector<TypeTotal> by_type() const;
  const TypeTotal& all() const { return all_; }

 private:
  void add(const TypeTotal& more);

  std::vector<TypeTotal> by_type_;
  TypeTotal all_;
};

}  // namespace kconv
