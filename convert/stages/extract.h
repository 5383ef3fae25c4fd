#pragma once

#include <optional>

#include "convert/plan.h"

namespace kconv {

// Both ends are included.
struct IndexRange {
  uint64_t first;
  uint64_t last;
};

// These select files from the plan, which is always of the whole store.
struct ExtractOptions {
  std::optional<IndexRange> layers;
  std::optional<IndexRange> experts;
};

// `folder`/experts, with one file for each routed expert.
Plan plan_extract(const Weights& weights, const std::string& folder, const ExtractOptions& options);

}  // namespace kconv
