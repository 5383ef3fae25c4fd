#pragma once

#include <cstdint>
#include <optional>
#include <queue>
#include <string_view>
#include <tuple>
#include <vector>

namespace kconv {

// Byte-pair encoding. Starting from single bytes, or from characters, keeps joining the adjacent
// parts that `rank_of(left, right)` ranks lowest, the leftmost on ties, until it ranks no pair.
// `left` and `right` are neighbouring views of `bytes`.
template <class RankOf>
std::vector<std::string_view> merge_pairs(std::string_view bytes, RankOf rank_of,
                                          bool starts_from_characters = false) {
  // A part is known by its first byte. An end of 0 marks one that was joined to the one before.
  std::vector<size_t> ends(bytes.size());
  std::vector<size_t> previous(bytes.size());
  using Pair = std::tuple<uint32_t, size_t, size_t>;  // rank, start, end
  std::priority_queue<Pair, std::vector<Pair>, std::greater<>> pairs;
  const auto part = [&](size_t start) { return bytes.substr(start, ends[start] - start); };
  const auto offer = [&](size_t left) {
    const size_t right = ends[left];
    if (right == bytes.size()) return;
    if (const std::optional<uint32_t> rank = rank_of(part(left), part(right))) {
      pairs.emplace(*rank, left, ends[right]);
    }
  };

  const auto continues = [&](size_t at) {
    return starts_from_characters && at < bytes.size() && (bytes[at] & 0xC0) == 0x80 &&
           (bytes[at - 1] & 0x80) != 0;
  };
  for (size_t start = 0, last = 0; start < bytes.size(); last = start, start = ends[start]) {
    previous[start] = last;
    ends[start] = start + 1;
    while (continues(ends[start])) ++ends[start];
  }
  for (size_t start = 0; start < bytes.size(); start = ends[start]) offer(start);
  while (!pairs.empty()) {
    const auto [rank, left, end] = pairs.top();
    pairs.pop();
    const size_t right = ends[left];
    if (right == 0 || right == bytes.size() || ends[right] != end) continue;  // out of date
    ends[left] = end;
    ends[right] = 0;
    if (end < bytes.size()) previous[end] = left;
    if (left > 0) offer(previous[left]);
    offer(left);
  }

  std::vector<std::string_view> parts;
  for (size_t start = 0; start < bytes.size(); start = ends[start]) parts.push_back(part(start));
  return parts;
}

}  // namespace kconv
