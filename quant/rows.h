#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

struct Compensation;

// What an encoder is given: a whole number of blocks, every weight within its type's limit.
struct Rows {
  std::span<const float> weights;
  // How much each column's squared error counts: any finite numbers that are not negative. The
  // weights are whole rows of this many columns. If it is empty, all count alike.
  std::span<const float> importance;
  // If set, it must be usable, the rows are one band wide and have an importance, and the type must
  // be one that compensates().
  const Compensation* compensation = nullptr;
  // With that, and unless it is empty: gets the mean square of each row's error in its output.
  std::span<double> losses;
};

// The encoder of a type that has no choices to weigh.
template <void (*kEncode)(std::span<const float>, MutableBytes)>
void unweighted(const Rows& rows, MutableBytes blocks) {
  kEncode(rows.weights, blocks);
}

}  // namespace kconv
