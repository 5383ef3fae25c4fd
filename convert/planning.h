#pragma once

#include <algorithm>

#include "convert/lanes.h"
#include "quant/bytes.h"

namespace kconv {

// What planning may use, where it has to compute. None of it changes the plan.
struct Planning {
  static constexpr uint64_t kLaneBytes = 12 * kMiB;  // enough to factor a band

  size_t threads = 0;  // 0 for every core
  uint64_t max_memory_bytes = kGiB;
  Supervision supervision;

  // The job counts whatever planning has held as spent, so this takes only a part of the limit.
  uint64_t cache_bytes() const { return max_memory_bytes / 32; }

  size_t lanes() const {
    return std::clamp<uint64_t>(max_memory_bytes / 4 / kLaneBytes, 1, resolve_threads(threads));
  }
  uint64_t most_held_bytes() const { return lanes() * kLaneBytes + cache_bytes(); }

  // Calls `task` for each index in parallel.
  void run(std::string_view activity, size_t count, const std::function<void(size_t)>& task) const {
    std::atomic<uint64_t> done = 0;
    run_lanes(
        lanes(), count, supervision,
        [&](size_t, size_t index) {
          task(index);
          ++done;
        },
        [&] { supervision.report({activity, done, count, "tensors"}); });
  }
};

}  // namespace kconv
