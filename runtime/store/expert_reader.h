#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "runtime/store/expert_checksums.h"
#include "runtime/store/loaded_expert.h"

namespace kconv {

// Reads expert files past the page cache, on threads of its own, in the order asked. Each file is
// cut into parts, so that even one keeps the disk's queue full.
class ExpertReader {
 public:
  struct Totals {
    uint64_t bytes = 0;
    std::chrono::duration<double> busy_time{};  // while any read was waiting or under way
  };

  // A file is taken from the first of `homes` that has it. One that is written after this is
  // refused, since it may be another checkpoint's.
  ExpertReader(FileSystem& files, const ExpertGeometry& geometry, std::vector<std::string> homes);
  ExpertReader(const ExpertReader&) = delete;
  ExpertReader& operator=(const ExpertReader&) = delete;
  ~ExpertReader();

  // Call it while no read is under way.
  void check_against(ExpertChecksums checksums) { checksums_ = std::move(checksums); }
  // `into` must not be touched until the result is ready, which is also where errors go.
  std::future<void> start(ExpertId id, LoadedExpert& into);
  Totals totals() const;
  const std::vector<std::string>& homes() const { return homes_; }

 private:
  struct Transfer;
  struct Part {
    std::shared_ptr<Transfer> transfer;
    uint64_t offset_bytes;
  };

  void work();
  void open(Transfer& transfer) const;
  uint64_t read(const Part& part) const;

  FileSystem& files_;
  ExpertGeometry geometry_;
  std::vector<std::string> homes_;
  std::set<std::pair<ExpertId, int64_t>> first_modified_ns_;  // of every copy
  ExpertChecksums checksums_;

  mutable std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<Part> waiting_;
  size_t unfinished_transfers_ = 0;
  bool is_closing_ = false;
  std::chrono::steady_clock::time_point busy_since_;
  Totals totals_;
  std::vector<std::jthread> threads_;
};

}  // namespace kconv
