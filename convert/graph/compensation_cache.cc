#include "convert/graph/compensation_cache.h"

#include <algorithm>

namespace kconv {
namespace {

// With the costs of its columns, and what the allocator adds.
uint64_t bytes_for(uint64_t floats) { return floats * sizeof(float) * 33 / 32 + 4 * kKiB; }

}  // namespace

// Lanes may be at work on a gate, an up and a down projection at once.
void CompensationCache::expect(uint64_t floats) {
  useful_bytes_ = std::max(useful_bytes_, 3 * bytes_for(floats));
}

void CompensationCache::set_memory(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  most_bytes_ = bytes;
  trim();
}

// The latest always stays, since the next task most likely wants it too.
void CompensationCache::trim() {
  while (held_bytes_ > most_bytes_ && slots_.size() > 1) {
    held_bytes_ -= slots_.back()->size_bytes;
    slots_.pop_back();
  }
}

std::shared_ptr<const Compensation> CompensationCache::get(
    const Key& key, uint64_t floats, const std::function<Compensation()>& make) {
  std::shared_ptr<Slot> slot;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(slots_, key, &Slot::key);
    if (found != slots_.end()) {
      slots_.splice(slots_.begin(), slots_, found);
    } else {
      Slot& fresh = *slots_.emplace_front(std::make_shared<Slot>());
      fresh.key = key;
      held_bytes_ += fresh.size_bytes = bytes_for(floats);
      trim();
    }
    slot = slots_.front();
  }
  const std::lock_guard lock(slot->making);
  std::optional<Compensation>& value = slot->value;
  return {slot, value ? &*value : &value.emplace(make())};
}

}  // namespace kconv
