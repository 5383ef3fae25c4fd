#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

// What an encoder is given: a whole number of blocks, every weight within its type's limit.
struct Rows {
  std::span<const float> weights;
  // How much each column's squared error counts: any finite numbers that are not negative. The
  // weights are whole rows of this many columns. If it is empty, all count alike.
  std::span<const float> importance;
};

// The encoder of a type that has no choices to weigh.
template <void (*kEncode)(std::span<const float>, MutableBytes)>
void unweighted(const Rows& rows, MutableBytes blocks) {
  kEncode(rows.weights, blocks);
}

}  // namespace kconv
