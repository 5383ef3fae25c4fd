// Whether the filesystems can take what is to be written.
#pragma once

#include <map>

#include "convert/executor/job_state.h"

namespace kconv {

struct Space {
  std::string folder;
  uint64_t needed_bytes = 0;
  uint64_t free_bytes = 0;

  int64_t spare_bytes() const {
    return static_cast<int64_t>(std::min<uint64_t>(free_bytes, INT64_MAX) - needed_bytes);
  }
};

class SpaceNeeds {
 public:
  void add(const JobContext& job, const JobState& state);
  // Of the filesystems that the jobs write to, the one with the least to spare.
  Space tightest() const;

 private:
  std::map<uint64_t, Space> by_device_;
};

// Tries out each file that is to end in a hole, with an empty temporary.
void check_holes(const JobContext& job, const JobState& state);

}  // namespace kconv
