#pragma once

#include <algorithm>

#include "convert/lanes.h"
#include "runtime/backend.h"

namespace kconv {

// Shares out work that is large enough to repay it. How it is cut never depends on the threads.
class Workers {
 public:
  explicit Workers(size_t threads)
      : count_(std::min(resolve_threads(threads), core_count())), pool_(threads) {}

  size_t count() const { return count_; }

  // Calls `work(i)` for each i below `count`, in tasks of `step`.
  template <class Work>
  void run(size_t count, size_t step, const Work& work) {
    const auto task = [&](size_t first, size_t end) {
      for (size_t i = first; i < end; ++i) work(i);
    };
    if (count <= step || count_ == 1) return task(0, count);
    pool_.run(divide_up(count, step),
              [&](size_t i) { task(i * step, std::min((i + 1) * step, count)); });
  }

  // Calls `work(token, head)`, which should take a few operations for each value.
  template <class Work>
  void for_each_vector(const View& view, const Work& work) {
    constexpr size_t kTaskValues = 16 * kKiB;
    run(view.tokens * view.heads, divide_up(kTaskValues, std::max<size_t>(view.width, 1)),
        [&](size_t i) { work(i / view.heads, i % view.heads); });
  }

 private:
  size_t count_;
  ComputePool pool_;
};

}  // namespace kconv
