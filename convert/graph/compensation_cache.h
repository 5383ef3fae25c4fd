#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "quant/compensation.h"

namespace kconv {

// Holds the bands that were factored last, since a band takes as long to factor as to use on
// several hundred rows. Safe to share between threads.
class CompensationCache {
 public:
  using Key = std::pair<const void*, uint64_t>;

  // `floats` is the size of one matrix's bands, which a piece goes through in turn.
  void expect(uint64_t floats);
  // The memory in which nothing is factored twice in a row. 0 if nothing is expected.
  uint64_t useful_bytes() const { return useful_bytes_; }
  // Besides what threads are using.
  void set_memory(uint64_t bytes);

  // Of several threads that want one key, one calls `make` and the others wait.
  std::shared_ptr<const Compensation> get(const Key& key, uint64_t floats,
                                          const std::function<Compensation()>& make);

 private:
  struct Slot {
    Key key;
    uint64_t size_bytes;
    std::mutex making;
    std::optional<Compensation> value;
  };

  void trim();

  std::mutex mutex_;
  std::list<std::shared_ptr<Slot>> slots_;  // the latest to be used is first
  uint64_t useful_bytes_ = 0;
  uint64_t most_bytes_ = 0;
  uint64_t held_bytes_ = 0;
};

}  // namespace kconv
