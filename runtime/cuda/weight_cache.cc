#include "runtime/cuda/weight_cache.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace kconv::gpu {

WeightCache::Slot::~Slot() {
  if (is_held()) cache_->drop(*this);
}

WeightCache::WeightCache(const Device& device, Limits limits, uint64_t transfer_bytes, Order order)
    : device_(device), uploader_(copying_, transfer_bytes), limits_(limits), order_(order) {}

uint64_t WeightCache::most_bytes() const {
  const uint64_t taken = device_.held_bytes() + limits_.spare_bytes;
  return std::min(limits_.most_bytes,
                  device_.memory_bytes() - std::min(device_.memory_bytes(), taken));
}

WeightCache::Claim WeightCache::claim(Slot& slot, uint64_t size_bytes, const Load& load,
                                      Kind kind) {
  if (!slot.is_held()) {
    make_room(size_bytes);
    fill(slot, size_bytes, load);
    slot.cache_ = this;
    slot.kind_ = kind;
    held_bytes_ += size_bytes;
    if (kind == Kind::kResident) {
      resident_bytes_ += size_bytes;
    } else {
      passing_.push_back(&slot);
    }
  }
  if (std::exchange(slot.last_visit_, visit_) != visit_) ++slot.uses_;
  slot.last_use_ = ++clock_;
  slot.is_claimed_ = true;
  if (slot.kind_ != Kind::kResident) claimed_bytes_ += size_bytes;
  return Claim(slot);
}

// Of equally rare parts the latest goes, so that a cycle longer than the cache still has hits.
// Spared are this layer's pieces, and the last two parts, whose kernels the copy would have to wait
// for.
void WeightCache::make_room(uint64_t size_bytes) {
  const auto worth = [&](const Slot* slot) {
    if (order_ == Order::kByLayer) {
      return std::tuple(slot->is_claimed_, false, slot->last_use_, uint64_t{0});
    }
    const bool is_spared = (slot->kind_ == Kind::kPiece && slot->last_visit_ == visit_) ||
                           slot->last_use_ + 2 > clock_;
    return std::tuple(slot->is_claimed_, is_spared, slot->uses_, ~slot->last_use_);
  };
  while (held_bytes_ + size_bytes > most_bytes() && !passing_.empty()) {
    Slot& slot = **std::ranges::min_element(passing_, {}, worth);
    if (slot.is_claimed_) return;
    check(cudaStreamWaitEvent(copying_, slot.contents_->last_access), "replace weights");
    slot.contents_->buffer.pass_to(copying_);
    drop(slot);
  }
}

void WeightCache::fill(Slot& slot, uint64_t size_bytes, const Load& load) {
  try {
    slot.contents_ = std::make_unique<Slot::Contents>(size_bytes, copying_);
    Slot::Contents& contents = *slot.contents_;
    load(uploader_, contents.buffer.data());
    check(cudaEventRecord(contents.last_access, copying_), "copy weights");
    check(cudaStreamWaitEvent(device_.stream(), contents.last_access), "copy weights");
    contents.buffer.pass_to(device_.stream());
  } catch (...) {
    slot.contents_.reset();
    throw;
  }
}

void WeightCache::release(Slot& slot) {
  slot.is_claimed_ = false;
  if (slot.kind_ == Kind::kResident) return;
  claimed_bytes_ -= slot.contents_->size_bytes;
  check_later(cudaEventRecord(slot.contents_->last_access, device_.stream()));
}

void WeightCache::drop(Slot& slot) {
  held_bytes_ -= slot.contents_->size_bytes;
  if (slot.kind_ == Kind::kResident) resident_bytes_ -= slot.contents_->size_bytes;
  std::erase(passing_, &slot);
  slot.contents_.reset();
}

}  // namespace kconv::gpu
