#include "runtime/store/expert_cache.h"

#include <algorithm>
#include <utility>

namespace kconv {

ExpertCache::ExpertCache(FileSystem& files, Spine spine, std::vector<std::string> homes,
                         uint64_t most_bytes)
    : spine_(std::move(spine)),
      most_slots_(std::max<uint64_t>(
          most_bytes / round_up(spine_.geometry.file_bytes, kStreamAlignment), 1)),
      entries_(spine_.geometry.count()),
      reader_(files, spine_.geometry, std::move(homes)) {}

ExpertStatistics ExpertCache::statistics() const {
  ExpertStatistics statistics = statistics_;
  const ExpertReader::Totals totals = reader_.totals();
  statistics.read_bytes = totals.bytes;
  statistics.read_seconds = totals.busy_time.count();
  statistics.held_bytes = slots_.size() * spine_.geometry.file_bytes;
  return statistics;
}

ExpertCache::Entry& ExpertCache::entry_of(ExpertId id) {
  return entries_.at(spine_.geometry.index_of(id).value_or(SIZE_MAX));
}

// Of equally rare experts the latest goes, so that a cycle longer than the cache still has hits.
ExpertCache::Slot* ExpertCache::free_slot() {
  if (slots_.size() < most_slots_) return &slots_.emplace_back(spine_);
  const auto worth = [](const Slot& slot) {
    return std::tuple(slot.is_claimed, slot.entry != nullptr ? slot.entry->uses : 0,
                      ~slot.last_use);
  };
  Slot& slot = *std::ranges::min_element(slots_, {}, worth);
  if (slot.is_claimed) return nullptr;
  if (slot.entry != nullptr) slot.entry->slot = nullptr;
  return &slot;
}

void ExpertCache::finish_reading(Slot& slot) {
  if (!slot.reading.valid()) return;
  const auto start = std::chrono::steady_clock::now();
  Entry* entry = std::exchange(slot.entry, nullptr);
  slot.reading.get();
  slot.entry = entry;
  entry->slot = &slot;
  statistics_.wait_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

ExpertCache::Request::Request(ExpertCache& cache, uint32_t layer, std::span<const uint32_t> experts)
    : cache_(cache) {
  for (const uint32_t expert : experts) {
    Entry& entry = cache.entry_of({layer, expert});
    ++entry.uses;
    ++cache.statistics_.requests;
    wanted_.push_back({{layer, expert}, entry.slot});
    if (entry.slot != nullptr) entry.slot->is_claimed = true;
  }
  start_reads();
}

// After a failure some reads are still under way. What they bring is dropped.
ExpertCache::Request::~Request() {
  if (lent_ != nullptr) lent_->is_claimed = false;
  for (const auto& [id, slot] : wanted_) {
    if (slot == nullptr) continue;
    slot->is_claimed = false;
    if (!slot->reading.valid()) continue;
    std::exchange(slot->reading, {}).wait();
    slot->entry = nullptr;
  }
}

void ExpertCache::Request::start_reads() {
  for (auto& [id, slot] : wanted_) {
    if (slot != nullptr) continue;
    slot = cache_.free_slot();
    if (slot == nullptr) return;
    slot->is_claimed = true;
    slot->entry = &cache_.entry_of(id);
    slot->reading = cache_.reader_.start(id, slot->expert);
  }
}

const LoadedExpert* ExpertCache::Request::next() {
  if (lent_ != nullptr) std::exchange(lent_, nullptr)->is_claimed = false;
  if (wanted_.empty()) return nullptr;
  start_reads();
  if (wanted_.front().slot == nullptr) {
    // Every slot holds an expert that comes later, so the last of those must be read again.
    Wanted& last = *std::find_if(wanted_.rbegin(), wanted_.rend(),
                                 [](const Wanted& wanted) { return wanted.slot != nullptr; });
    std::exchange(last.slot, nullptr)->is_claimed = false;
    start_reads();
  }
  lent_ = wanted_.front().slot;
  wanted_.pop_front();
  lent_->last_use = ++cache_.clock_;
  if (!lent_->reading.valid()) ++cache_.statistics_.hits;
  cache_.finish_reading(*lent_);
  return &lent_->expert;
}

}  // namespace kconv
