// What each type would do to a tensor, going by a sample of its rows.
#pragma once

#include "convert/plan.h"

namespace kconv {

struct Trial {
  const Codec* type;
  bool is_native;
  Distortion distortion;  // for one whole row, on average

  // The mean square of the error in the outputs, over that of the outputs.
  double relative_error() const;
};

// Reads a few hundred thousand weights, whatever the size of the tensor, and encodes them with the
// section's statistics. Leaves out a type that cannot hold them. The results are the same on every
// machine.
std::vector<Trial> try_types(const Section& section, std::span<const Codec* const> types);

}  // namespace kconv
