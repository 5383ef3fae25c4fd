#pragma once

#include <algorithm>
#include <vector>

#include "runtime/cuda/uploader.h"

namespace kconv::gpu {

// All the device memory that matrices take. Each part of a model is copied in on a stream of its
// own when it is first needed. Residents then stay, and the others make room for each other.
class WeightCache {
 public:
  // A piece is needed again for each slice of a batch, and an expert only once.
  enum class Kind : uint8_t { kResident, kPiece, kExpert };

  // The place of one part, whether or not it is on the device. The cache must outlive it.
  class Slot {
   public:
    Slot() = default;
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;
    ~Slot();

    bool is_held() const { return contents_ != nullptr; }

   private:
    friend WeightCache;
    struct Contents {
      Contents(uint64_t bytes, cudaStream_t stream) : buffer(bytes, stream), size_bytes(bytes) {}

      Buffer buffer;
      uint64_t size_bytes;
      Event last_access;
    };

    WeightCache* cache_ = nullptr;
    std::unique_ptr<Contents> contents_;
    uint64_t uses_ = 0;
    uint64_t last_use_ = 0;
    uint64_t last_visit_ = 0;
    Kind kind_ = Kind::kExpert;
    bool is_claimed_ = false;
  };

  struct Release {
    void operator()(Slot* slot) const { slot->cache_->release(*slot); }
  };
  // Keeps a part on the device. It must last until the kernels that read it have been launched.
  class Claim {
   public:
    Claim() = default;
    explicit operator bool() const { return slot_ != nullptr; }
    const uint8_t* data() const { return slot_->contents_->buffer.data(); }

   private:
    friend WeightCache;
    explicit Claim(Slot& slot) : slot_(&slot) {}

    std::unique_ptr<Slot, Release> slot_;
  };

  // A token passes every layer before it returns to one, so there the part to drop is the least
  // often used. A batch that goes a layer at a time is done with the least recently used.
  enum class Order : uint8_t { kByToken, kByLayer };
  using Load = std::function<void(Uploader& uploader, uint8_t* to)>;

  struct Limits {
    uint64_t most_bytes;
    uint64_t spare_bytes;  // of the device's memory, to leave free besides what it holds for tokens
  };

  WeightCache(const Device& device, Limits limits, uint64_t transfer_bytes, Order order);

  // For now: it falls as the device holds more for tokens.
  uint64_t most_bytes() const;
  // What is never given to residents, so that the other parts can pass through.
  uint64_t reserve_bytes() const { return std::min(most_bytes() / 4, kGiB); }
  bool has_room_for_resident(uint64_t size_bytes) const {
    return resident_bytes_ + size_bytes + reserve_bytes() <= most_bytes();
  }
  // Whether so much more can be claimed within the limit.
  bool has_room(uint64_t size_bytes) const {
    return resident_bytes_ + claimed_bytes_ + size_bytes <= most_bytes();
  }
  uint64_t most_pinned_bytes() const { return uploader_.most_pinned_bytes(); }

  // Calls `load` unless the slot is held. Succeeds even if there is no room, so that any limit
  // runs.
  Claim claim(Slot& slot, uint64_t size_bytes, const Load& load, Kind kind);
  // Says that another layer is about to be computed.
  void start_visit() { ++visit_; }

 private:
  void make_room(uint64_t size_bytes);
  void fill(Slot& slot, uint64_t size_bytes, const Load& load);
  void release(Slot& slot);
  void drop(Slot& slot);

  const Device& device_;
  Stream copying_;
  Uploader uploader_;
  Limits limits_;
  Order order_;
  std::vector<Slot*> passing_;  // those that are held and not resident
  uint64_t held_bytes_ = 0;
  uint64_t resident_bytes_ = 0;
  uint64_t claimed_bytes_ = 0;  // of passing_
  uint64_t clock_ = 0;
  uint64_t visit_ = 1;
};

}  // namespace kconv::gpu
