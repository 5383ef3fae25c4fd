// Gives a download's hashes the bytes that a job reads anyway. A hash takes a shard's bytes in
// order, so those that come a little early are held, and only the rest is read separately.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "convert/executor/job_state.h"
#include "convert/executor/piece_maker.h"

namespace kconv {

// Safe to share between threads. `job` must outlive it.
class HashFeed {
 public:
  // `runs` are what will be read, in about that order.
  HashFeed(const JobContext& job, std::span<const PieceRun> runs);

  // Calls `load`, which reads that run, and hashes it once the earlier ones under way are hashed.
  // An input error if that shows a shard to be damaged.
  void pass(size_t run, const std::function<const SourceBuffer&()>& load);

 private:
  // What one run reads of one shard.
  struct Visit {
    uint32_t run;
    uint32_t input;
    uint64_t first_byte;
    uint64_t main_byte;  // where its longest read ends
    uint64_t size_bytes;
    uint64_t earlier_bytes;  // of all the visits before it, to any shard
    uint64_t wait_from;      // after this visit, the hash waits for nothing before this byte
  };

  struct Range {
    Bytes bytes;
    bool is_held = false;  // in held_space_, and not in a lane's buffer
  };
  using Ranges = std::multimap<std::pair<uint32_t, uint64_t>, Range>;  // by input and offset

  void add_visits(uint32_t run, std::span<const Piece> pieces);
  void schedule(std::span<Visit* const> of_shard) const;
  void hash(std::span<const Visit> visits, const SourceBuffer& source);
  void hold(Ranges ranges);

  const JobContext& job_;
  std::vector<Visit> visits_;  // in the order of the runs

  std::mutex mutex_;
  std::condition_variable has_left_;
  std::set<size_t> under_way_;

  std::mutex hashing_;  // guards the rest
  StreamBuffer buffer_;
  // One buffer for all, since fresh pages for each range cost nearly as much as hashing it.
  StreamBuffer held_space_;
  Ranges held_;
};

}  // namespace kconv
