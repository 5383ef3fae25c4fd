#include "convert/lanes.h"

#include <tbb/info.h>
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <thread>
#include <vector>

#include "convert/cpu_quota.h"
#include "quant/bytes.h"
#include "quant/error.h"

namespace kconv {
namespace {

// What the lanes of one run share.
class Queue {
 public:
  Queue(size_t lane_count, size_t task_count) : running_(lane_count), end_(task_count) {}

  void work(size_t lane, const Supervision& supervision,
            const std::function<void(size_t, size_t)>& task) {
    for (size_t index = next_++; index < end_; index = next_++) {
      attempt(index, [&] {
        supervision.check();
        task(lane, index);
      });
    }
    const std::lock_guard lock(mutex_);
    --running_;
    ended_.notify_one();
  }

  template <class Action>
  void attempt(size_t index, const Action& action) {
    try {
      action();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      end_ = 0;
      if (failure_ && index >= failed_index_) return;
      failure_ = std::current_exception();
      failed_index_ = index;
    }
  }

  bool wait_for_end(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    return ended_.wait_for(lock, patience, [&] { return running_ == 0; });
  }

  void cancel() { end_ = 0; }
  void throw_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  size_t running_;
  std::atomic<size_t> next_ = 0;
  std::atomic<size_t> end_;
  std::exception_ptr failure_;
  size_t failed_index_ = 0;
};

}  // namespace

void Supervision::check() const {
  if (stop != nullptr && *stop) throw Error(ErrorKind::kInterrupted, "interrupted");
}

void run_lanes(size_t lane_count, size_t task_count, const Supervision& supervision,
               const std::function<void(size_t, size_t)>& task, const std::function<void()>& tick) {
  lane_count = std::min(lane_count, task_count);
  Queue queue(lane_count, task_count);
  std::vector<std::jthread> lanes;
  try {
    for (size_t lane = 0; lane < lane_count; ++lane) {
      lanes.emplace_back([&, lane] { queue.work(lane, supervision, task); });
    }
  } catch (const std::system_error& error) {
    queue.cancel();
    fail_resource("cannot start a thread: {}; lower --threads, or raise ulimit -v and -u",
                  error.what());
  }
  for (bool has_ended = false; !has_ended;) {
    has_ended = queue.wait_for_end(std::chrono::milliseconds(100));
    queue.attempt(task_count, tick);
  }
  queue.throw_failure();
}

uint64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * kKiB;
}

size_t core_count() { return static_cast<size_t>(tbb::info::default_concurrency()); }

size_t resolve_threads(size_t threads) {
  if (threads != 0) return threads;
  static const size_t quota = cpu_quota().value_or(SIZE_MAX);
  return std::min(core_count(), quota);
}

struct ComputePool::Arena : tbb::task_arena {
  using task_arena::task_arena;
};

// Places kept for callers get no worker thread, which would only spin while the callers are enough.
ComputePool::ComputePool(size_t threads, size_t callers) {
  threads = std::min(resolve_threads(threads), core_count());
  arena_ = std::make_unique<Arena>(static_cast<int>(threads),
                                   static_cast<unsigned>(std::clamp<size_t>(callers, 1, threads)));
  // Left to the first caller, a failure here would keep the others waiting for good.
  arena_->initialize();
}

ComputePool::~ComputePool() = default;

void ComputePool::run(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
  const auto attempt = [&](size_t index) {
    try {
      if (!has_failed) work(index);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  try {
    arena_->execute([&] {
      // Isolated, so that a caller whose own work is done returns rather than take on another's.
      tbb::this_task_arena::isolate(
          [&] { tbb::parallel_for(size_t{0}, count, attempt, tbb::simple_partitioner()); });
    });
  } catch (...) {
    // oneTBB may keep its own locks when it runs out of memory, and other callers would then hang.
    std::terminate();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kconv
