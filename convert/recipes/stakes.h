// Makes the errors of different tensors comparable. The method is in docs/best-fit.md.
#pragma once

#include "convert/recipes/statistics.h"

namespace kconv {

// What it takes to put a price on one tensor's error.
struct Exposure {
  const Section* section;
  std::string_view entry_name;
  Distortion row;  // only its energies count; of an average row, with any scale of the tensor's
};

struct Stakes {
  // For each tensor, the KL divergence per unit of relative error, while the error is small.
  std::vector<double> values;
  size_t measured = 0;  // the others are typical of their roles
};

// `statistics` may be null.
Stakes stakes_of(std::span<const Exposure> tensors, const Statistics* statistics);

}  // namespace kconv
