#pragma once

#include "convert/plan.h"

namespace kconv {

struct ZeroFinding {
  uint32_t source;
  std::string message;
};

// The source's tensors that are all zero, other than those that often are, and those that have a
// long run of zeros. A shard has at most a few findings, the last of which counts the rest.
std::vector<ZeroFinding> describe_zeros(const PlanSource& source,
                                        const std::vector<SourceRange>& zeros);

}  // namespace kconv
