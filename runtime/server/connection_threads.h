#pragma once

#include <httplib.h>

#include <future>
#include <list>

namespace kconv {

// Gives each connection a thread. In the library's own small pool, a few clients that send slowly
// or wait for their turn would keep all others out.
class ConnectionThreads final : public httplib::TaskQueue {
 public:
  // Void, or in later versions of the library whether the task was taken.
  using Taken = decltype(std::declval<httplib::TaskQueue&>().enqueue({}));

  Taken enqueue(std::function<void()> task) override {
    forget_finished();
    while (running_.size() >= kMostConnections) {
      running_.front().wait_for(std::chrono::milliseconds(10));
      forget_finished();
    }
    try {
      running_.push_back(std::async(std::launch::async, task));
    } catch (const std::system_error&) {
      task();  // with no thread to be had, the next client waits
    }
    return static_cast<Taken>(true);
  }

  void shutdown() override { running_.clear(); }

 private:
  static constexpr size_t kMostConnections = 1024;

  void forget_finished() {
    running_.remove_if([](const std::future<void>& thread) {
      return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  }

  std::list<std::future<void>> running_;
};

}  // namespace kconv
