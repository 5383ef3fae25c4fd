#pragma once

#include "runtime/store/expert_reader.h"

namespace kconv {

struct ExpertStatistics {
  uint64_t requests = 0;  // a batch of tokens asks for each expert once
  uint64_t hits = 0;
  uint64_t read_bytes = 0;
  double read_seconds = 0;  // while any read was under way
  double wait_seconds = 0;  // while computing stood still for one
  uint64_t held_bytes = 0;

  double hit_rate() const {
    return requests == 0 ? 0 : static_cast<double>(hits) / static_cast<double>(requests);
  }
  double read_rate() const {
    return read_seconds == 0 ? 0 : static_cast<double>(read_bytes) / read_seconds;
  }
};

// Holds a bounded number of a store's experts, and reads the others as they are asked for. A token
// passes every layer before it returns to one, so the least recently used expert is the one that is
// needed soonest. The one to go is instead the least often used. Not thread-safe.
class ExpertCache {
  struct Slot;

 public:
  // The experts that one layer wants. Only one may exist at a time.
  class Request {
   public:
    Request(ExpertCache& cache, uint32_t layer, std::span<const uint32_t> experts);
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request();

    // Each in the order asked for, and then null. It is valid until the next call.
    const LoadedExpert* next();

   private:
    struct Wanted {
      ExpertId id;
      Slot* slot;  // null until there is room for it
    };

    void start_reads();

    ExpertCache& cache_;
    std::deque<Wanted> wanted_;
    Slot* lent_ = nullptr;
  };

  // Holds one expert even if `most_bytes` has no room for it.
  ExpertCache(FileSystem& files, Spine spine, std::vector<std::string> homes, uint64_t most_bytes);

  const Spine& spine() const { return spine_; }
  const std::vector<std::string>& homes() const { return reader_.homes(); }
  // For the experts that are read from now on. Call it while there is no request.
  void check_against(ExpertChecksums checksums) { reader_.check_against(std::move(checksums)); }
  // Starts to read as many as there is room for.
  std::unique_ptr<Request> request(uint32_t layer, std::span<const uint32_t> experts) {
    return std::make_unique<Request>(*this, layer, experts);
  }
  ExpertStatistics statistics() const;
  // What it would hold if full.
  uint64_t capacity_bytes() const {
    return std::min(most_slots_, entries_.size()) * spine_.geometry.file_bytes;
  }

 private:
  struct Entry {
    uint32_t uses = 0;
    Slot* slot = nullptr;
  };
  struct Slot {
    explicit Slot(const Spine& spine) : expert(spine) {}

    LoadedExpert expert;
    Entry* entry = nullptr;     // null while it holds nothing
    std::future<void> reading;  // valid until the read has been waited for
    uint64_t last_use = 0;
    bool is_claimed = false;
  };

  Entry& entry_of(ExpertId id);
  // Null if every slot is claimed.
  Slot* free_slot();
  void finish_reading(Slot& slot);

  Spine spine_;
  size_t most_slots_;
  std::vector<Entry> entries_;
  std::deque<Slot> slots_;
  ExpertStatistics statistics_;
  uint64_t clock_ = 0;
  ExpertReader reader_;  // last, so that it stops before the slots go
};

}  // namespace kconv
