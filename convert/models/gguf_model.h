#pragma once

#include "convert/graph/leaves.h"
#include "convert/models/architecture.h"

namespace kconv {

// A GGUF of any architecture as it stands, without the keys that describe its files. A spine is
// refused, since it lacks its experts. `source` must outlive the result.
Model model_of(const GgufModel& source, Checks checks);

}  // namespace kconv
