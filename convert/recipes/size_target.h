// Turns a limit on the output's size into rules that name each tensor's type.
#pragma once

#include "convert/recipes/forecaster.h"
#include "convert/recipes/recipe.h"

namespace kconv {

// The most that all of the output's files may have together. Only one of the two is set.
struct SizeTarget {
  uint64_t size_bytes = 0;
  double bits_per_weight = 0;

  std::string_view flag() const { return size_bytes != 0 ? "--target-size" : "--target-bpw"; }
  uint64_t bytes_for(const Model& model) const;
};

// The choice takes the form of rules, so that the manifest and a saved recipe each give the same
// plan. They cover the tensors that `recipe` leaves to its mix. Adds to the plan's notes.
std::vector<TypeRule> fit_to_target(const SizeTarget& target, const Model& model,
                                    const Recipe& recipe, const Forecaster& forecaster,
                                    const Forecaster::Sizer& size_of, Plan& plan);

}  // namespace kconv
