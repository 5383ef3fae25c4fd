#include "convert/executor/hash_feed.h"

#include <algorithm>

namespace kconv {
namespace {

// Of items with a position and a weight, the indexes of the heaviest subsequence whose positions do
// not fall, from its last to its first.
std::vector<size_t> heaviest_rising(std::span<const std::pair<uint64_t, uint64_t>> items) {
  struct Chain {
    uint64_t weight = 0;
    size_t last = SIZE_MAX;
  };
  // By the position that they end at. Those that end later are heavier.
  std::map<uint64_t, Chain> chains{{0, {}}};
  std::vector<size_t> previous;
  for (const auto& [position, weight] : items) {
    auto later = chains.upper_bound(position);
    const Chain before = std::prev(later)->second;
    const Chain chain{before.weight + weight, previous.size()};
    previous.push_back(before.last);
    while (later != chains.end() && later->second.weight <= chain.weight) {
      later = chains.erase(later);
    }
    chains[position] = chain;
  }
  std::vector<size_t> indexes;
  for (size_t i = chains.rbegin()->second.last; i != SIZE_MAX; i = previous[i]) {
    indexes.push_back(i);
  }
  return indexes;
}

std::optional<uint64_t> first_gap(const std::map<uint64_t, uint64_t>& used, uint64_t size_bytes) {
  uint64_t gap_start = 0;
  for (const auto& [start, end] : used) {
    if (start - gap_start >= size_bytes) return gap_start;
    gap_start = end;
  }
  return std::nullopt;
}

}  // namespace

HashFeed::HashFeed(const JobContext& job, std::span<const PieceRun> runs)
    : job_(job),
      buffer_(job.downloads.has_hashes() ? DownloadCheck::kBufferBytes : 0),
      held_space_(job.budget.held_space_bytes()) {
  if (!job.downloads.has_hashes()) return;
  for (uint32_t run = 0; run < runs.size(); ++run) add_visits(run, runs[run].pieces(job.plan));
  std::map<uint32_t, std::vector<Visit*>> by_shard;
  for (Visit& visit : visits_) by_shard[visit.input].push_back(&visit);
  for (const auto& [input, visits] : by_shard) schedule(visits);
}

void HashFeed::add_visits(uint32_t run, std::span<const Piece> pieces) {
  std::map<uint32_t, std::vector<Extent>> by_shard;
  for (const Piece& piece : pieces) {
    for (const Extent& read : reads_of(job_.plan, piece)) {
      if (read.input->place_bytes != 0 || !job_.downloads.is_pending(read.input->index)) continue;
      by_shard[read.input->index].push_back(read);
    }
  }
  for (const auto& [input, reads] : by_shard) {
    const uint64_t earlier_bytes =
        visits_.empty() ? 0 : visits_.back().earlier_bytes + visits_.back().size_bytes;
    const Extent longest = std::ranges::max(reads, {}, &Extent::size_bytes);
    visits_.push_back({run, input, std::ranges::min(reads, {}, &Extent::offset_bytes).offset_bytes,
                       longest.end_bytes(), SourceBuffer::footprint_bytes(reads), earlier_bytes,
                       0});
  }
}

// The hash never waits for what no later run reads. Nor does it fall far behind the runs that pass
// through most of the shard in order: it is cheaper to read again a spine's tensors, or scales that
// lie apart from their codes.
void HashFeed::schedule(std::span<Visit* const> of_shard) const {
  uint64_t first_to_come = UINT64_MAX;
  for (auto visit = of_shard.rbegin(); visit != of_shard.rend(); ++visit) {
    (*visit)->wait_from = first_to_come;
    first_to_come = std::min(first_to_come, round_down((*visit)->first_byte, kStreamAlignment));
  }
  std::vector<std::pair<uint64_t, uint64_t>> items;
  for (const Visit* visit : of_shard) items.emplace_back(visit->main_byte, visit->size_bytes);
  for (const size_t index : heaviest_rising(items)) {
    Visit& visit = *of_shard[index];
    const uint64_t lag_bytes = std::min(visit.main_byte, job_.budget.held_bytes);
    visit.wait_from = std::max(visit.wait_from, visit.main_byte - lag_bytes);
  }
  // What it held for a few stragglers would take the room that the next shards need.
  const uint64_t room_bytes = job_.budget.held_bytes / 2;
  uint64_t past_bytes = 0;
  for (const Visit* visit : of_shard) past_bytes += visit->size_bytes;
  uint64_t later_bytes = 0;
  for (size_t i = of_shard.size() - 1; i > 0; --i) {
    later_bytes += of_shard[i]->size_bytes;
    past_bytes -= of_shard[i]->size_bytes;
    if (later_bytes > std::min(room_bytes, past_bytes)) break;
    if (of_shard[i]->earlier_bytes - of_shard[i - 1]->earlier_bytes > room_bytes) {
      of_shard[i - 1]->wait_from = UINT64_MAX;
    }
  }
}

void HashFeed::pass(size_t run, const std::function<const SourceBuffer&()>& load) {
  const std::span<const Visit> visits = std::ranges::equal_range(visits_, run, {}, &Visit::run);
  if (visits.empty()) {
    load();
    return;
  }
  const auto leave = [run](HashFeed* feed) {
    const std::lock_guard lock(feed->mutex_);
    feed->under_way_.erase(run);
    feed->has_left_.notify_all();
  };
  const std::unique_ptr<HashFeed, decltype(leave)> place_in_line(this, leave);
  {
    const std::lock_guard lock(mutex_);
    under_way_.insert(run);
  }
  const SourceBuffer& source = load();
  {
    std::unique_lock lock(mutex_);
    has_left_.wait(lock, [&] { return *under_way_.begin() == run; });
  }
  const std::lock_guard lock(hashing_);
  hash(visits, source);
  job_.downloads.refuse_damaged();
}

void HashFeed::hash(std::span<const Visit> visits, const SourceBuffer& source) {
  DownloadCheck& check = job_.downloads;
  Ranges ranges = std::exchange(held_, {});
  for (const Extent& loaded : source.loaded()) {
    const uint32_t input = loaded.input->index;
    if (loaded.input->place_bytes != 0 || std::ranges::count(visits, input, &Visit::input) == 0) {
      continue;
    }
    ranges.emplace(std::pair(input, loaded.offset_bytes), Range{source.view(loaded)});
  }
  for (const Visit& visit : visits) {
    for (auto next = ranges.lower_bound({visit.input, 0}); next != ranges.end();
         next = ranges.erase(next)) {
      const auto [input, offset] = next->first;
      if (input != visit.input || offset > std::max(visit.wait_from, check.hashed_bytes(input))) {
        break;
      }
      check.read_until(input, offset, buffer_);
      check.add(input, offset, next->second.bytes);
    }
    check.read_until(visit.input, visit.wait_from, buffer_);
  }
  hold(std::move(ranges));
}

// Shards are passed in order, so the last ranges have longest to wait, and are the ones to drop.
void HashFeed::hold(Ranges ranges) {
  auto end = ranges.begin();
  for (uint64_t bytes = 0; end != ranges.end(); ++end) {
    bytes += round_up(end->second.bytes.size(), kStreamAlignment);
    if (bytes > job_.budget.held_bytes) break;
  }
  ranges.erase(end, ranges.end());

  const MutableBytes space = held_space_.bytes();
  std::map<uint64_t, uint64_t> used{{space.size(), space.size()}};  // from each start to its end
  for (const auto& [place, range] : ranges) {
    if (!range.is_held) continue;
    const uint64_t start = range.bytes.data() - space.data();
    used[start] = start + range.bytes.size();
  }
  for (auto& [place, range] : ranges) {
    if (range.is_held || range.bytes.empty()) continue;
    const std::optional<uint64_t> start = first_gap(used, range.bytes.size());
    if (!start) continue;
    used[*start] = *start + range.bytes.size();
    std::ranges::copy(range.bytes, &space[*start]);
    range = {space.subspan(*start, range.bytes.size()), true};
  }
  std::erase_if(ranges, [](const auto& entry) { return !entry.second.is_held; });
  held_ = std::move(ranges);
}

}  // namespace kconv
