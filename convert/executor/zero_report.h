#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

struct ZeroFinding {
  std::string tensor;  // empty if it counts the rest
  std::string message;
};

// The source's tensors that are all zero, other than those that often are, and those that have a
// long run of zeros. A shard has at most a few findings, and then one that counts the rest. One
// that has a download's hash has none, since that decides.
std::vector<ZeroFinding> suspect_zeros(const JobContext& job, std::vector<SourceRange> zeros);

// The same, whatever hashes the shards have.
std::vector<ZeroFinding> suspect_zeros(const PlanSource& source, std::vector<SourceRange> zeros);

// The same warnings, for the job that wrote this manifest and those that wrote its source.
std::vector<std::string> recorded_zeros(FileSystem& files, const std::string& manifest);

}  // namespace kconv
