// Another release lays the same model out otherwise: a header has other keys, so that every offset
// moves, and a mix picks other types.
#pragma once

#include "convert/replanner.h"

namespace kconv {

struct RecordedPlan {
  Plan today;  // what this release makes of the recorded options and types
  // The recorded files, with today's tensors in their places, and zeros for what today's plan
  // lacks. A file whose tensors have other sizes is left out. Empty if today's layout is the same.
  std::optional<Plan> recorded;

  const Plan& plan() const { return recorded ? *recorded : today; }
};

// Of a store, without the experts.
RecordedPlan replan_as_recorded(FileSystem& files, Replanner& replanner,
                                const std::string& manifest, const std::string& artifact);

}  // namespace kconv
