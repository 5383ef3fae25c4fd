// Threads that wait on the disk, and the pool that computes for them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace kconv {

struct Progress {
  std::string_view activity;
  uint64_t done;
  uint64_t total;
  std::string_view unit;  // what they count, if not bytes
};

// How the caller watches and stops long work. Both members are optional.
struct Supervision {
  std::function<void(const Progress&)> on_progress;  // called on the caller's thread
  const std::atomic<bool>* stop = nullptr;

  void report(const Progress& progress) const {
    if (on_progress) on_progress(progress);
  }
  // Throws an error of the kind kInterrupted if a stop was asked for.
  void check() const;
};

// Calls `task(lane, index)` for each index below `task_count`, starting them in order on
// `lane_count` threads. Meanwhile the calling thread calls `tick` several times a second, and once
// more when the lanes have ended for any reason. A failure or a stop lets running tasks finish, and
// is then thrown; of several failures, that of the lowest index.
void run_lanes(size_t lane_count, size_t task_count, const Supervision& supervision,
               const std::function<void(size_t, size_t)>& task, const std::function<void()>& tick);

// The most memory that the process has held so far, mapped pages included.
uint64_t peak_resident_bytes();

// The cores that the process may run on.
size_t core_count();
// 0 stands for those, or for the CPU quota of the process if that is lower.
size_t resolve_threads(size_t threads);

// Keeps computation within a number of threads, whichever threads ask for it.
class ComputePool {
 public:
  // Up to `callers` threads are expected in run() at once.
  explicit ComputePool(size_t threads, size_t callers = 1);
  ComputePool(const ComputePool&) = delete;
  ComputePool& operator=(const ComputePool&) = delete;
  ~ComputePool();

  // Calls `work` for each index below `count`, in parallel, and returns when all are done.
  void run(size_t count, const std::function<void(size_t)>& work);

 private:
  struct Arena;
  std::unique_ptr<Arena> arena_;
};

}  // namespace kconv
