// The little of oneTBB that kconv uses, on plain threads. ThreadSanitizer cannot see how the real
// library, which is built without it, orders its tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace tbb {

namespace info {
inline int default_concurrency() { return static_cast<int>(std::thread::hardware_concurrency()); }
}  // namespace info

namespace this_task_arena {
inline thread_local int places = 1;

template <class Work>
void isolate(const Work& work) {
  work();
}
}  // namespace this_task_arena

class task_arena {
 public:
  task_arena(int places, unsigned /*reserved*/) : places_(places) {}

  void initialize() const {}

  template <class Work>
  void execute(const Work& work) const {
    this_task_arena::places = places_;
    work();
  }

 private:
  int places_;
};

struct simple_partitioner {};

template <class Work>
void parallel_for(size_t first, size_t end, const Work& work, simple_partitioner /*unused*/) {
  std::atomic<size_t> next = first;
  const auto take = [&] {
    // Relaxed, so that taking a task orders nothing.
    for (size_t i = 0; (i = next.fetch_add(1, std::memory_order_relaxed)) < end;) work(i);
  };
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < std::min<size_t>(this_task_arena::places, end - first); ++i) {
    helpers.push_back(std::async(std::launch::async, take));
  }
  take();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace tbb
