#include "runtime/cuda/weight_cache.h"

#include <algorithm>
#include <tuple>

namespace kconv::gpu {

WeightCache::Slot::~Slot() {
  if (is_held()) cache_->drop(*this);
}

WeightCache::WeightCache(const Device& device, uint64_t most_bytes, uint64_t transfer_bytes,
                         Order order)
    : computing_(device.stream()),
      uploader_(copying_, transfer_bytes),
      most_bytes_(most_bytes),
      order_(order) {}

WeightCache::Claim WeightCache::claim(Slot& slot, uint64_t size_bytes, const Load& load,
                                      bool is_resident) {
  if (!slot.is_held()) {
    make_room(size_bytes);
    fill(slot, size_bytes, load);
    slot.cache_ = this;
    slot.is_resident_ = is_resident;
    held_bytes_ += size_bytes;
    if (is_resident) {
      resident_bytes_ += size_bytes;
    } else {
      passing_.push_back(&slot);
    }
  }
  ++slot.uses_;
  slot.last_use_ = ++clock_;
  slot.is_claimed_ = true;
  if (!slot.is_resident_) claimed_bytes_ += size_bytes;
  return Claim(slot);
}

// Of equally rare parts the latest goes, so that a cycle longer than the cache still has hits.
void WeightCache::make_room(uint64_t size_bytes) {
  const auto worth = [&](const Slot* slot) {
    return order_ == Order::kByToken ? std::tuple(slot->is_claimed_, slot->uses_, ~slot->last_use_)
                                     : std::tuple(slot->is_claimed_, slot->last_use_, uint64_t{0});
  };
  while (held_bytes_ + size_bytes > most_bytes_ && !passing_.empty()) {
    Slot& slot = **std::ranges::min_element(passing_, {}, worth);
    if (slot.is_claimed_) return;
    check(cudaStreamWaitEvent(copying_, slot.contents_->last_access), "replace weights");
    slot.contents_->buffer.pass_to(copying_);
    drop(slot);
  }
}

void WeightCache::fill(Slot& slot, uint64_t size_bytes, const Load& load) {
  try {
    Slot::Contents& contents = slot.contents_.emplace(size_bytes, copying_);
    load(uploader_, contents.buffer.data());
    check(cudaEventRecord(contents.last_access, copying_), "copy weights");
    check(cudaStreamWaitEvent(computing_, contents.last_access), "copy weights");
    contents.buffer.pass_to(computing_);
  } catch (...) {
    slot.contents_.reset();
    throw;
  }
}

void WeightCache::release(Slot& slot) {
  slot.is_claimed_ = false;
  if (slot.is_resident_) return;
  claimed_bytes_ -= slot.contents_->size_bytes;
  check_later(cudaEventRecord(slot.contents_->last_access, computing_));
}

void WeightCache::drop(Slot& slot) {
  held_bytes_ -= slot.contents_->size_bytes;
  if (slot.is_resident_) resident_bytes_ -= slot.contents_->size_bytes;
  std::erase(passing_, &slot);
  slot.contents_.reset();
}

}  // namespace kconv::gpu
