#include "quant/codebook.h"

#include <algorithm>
#include <bitset>
#include <map>

namespace kconv {
namespace {

// For each slot, the rows that must look at it.
using Users = std::vector<std::bitset<128>>;

// Second halves have many first halves in common, and the least of a pair need be found only once.
std::vector<std::array<uint16_t, 2>> share_pairs(Users& users, size_t most_slots) {
  constexpr size_t kLeastUsers = 3;  // a fork costs two loads and a store
  std::vector<std::array<uint16_t, 2>> forks;
  while (users.size() < most_slots) {
    std::array<uint16_t, 2> best{};
    size_t most = 0;
    for (size_t a = 0; a < users.size(); ++a) {
      if (users[a].count() <= most) continue;
      for (size_t b = 0; b < a; ++b) {
        if (const size_t shared = (users[a] & users[b]).count(); shared > most) {
          most = shared;
          best = {static_cast<uint16_t>(a), static_cast<uint16_t>(b)};
        }
      }
    }
    if (most < kLeastUsers) break;
    users.push_back(users[best[0]] & users[best[1]]);
    for (const uint16_t slot : best) users[slot] &= ~users.back();
    forks.push_back(best);
  }
  return forks;
}

}  // namespace

template <size_t kWidth>
Codebook<kWidth>::Codebook(std::span<const uint16_t> keys,
                           const std::array<float, 16>& level_values)
    : levels(level_values), codes(size_t{1} << 2 * kHalfBits) {
  const auto level_of = [](uint32_t key, size_t i) {
    return key >> (kLevelBits * i) & ((1U << kLevelBits) - 1);
  };
  const auto number_of = [&](uint32_t half) {
    uint32_t number = 0;
    for (size_t i = kWidth / 2; i-- > 0;) number = number * kLevels + level_of(half, i);
    return number;
  };

  Users users(kHalves);
  std::map<uint32_t, uint32_t> second_keys;
  for (const uint16_t key : keys) {
    codes[key] = static_cast<uint16_t>(entries.size());
    std::array<float, kWidth>& entry = entries.emplace_back();
    for (size_t i = 0; i < kWidth; ++i) entry[i] = levels[level_of(key, i)];
    users[number_of(key)].set(number_of(key >> kHalfBits));
    second_keys[number_of(key >> kHalfBits)] = key >> kHalfBits << kHalfBits;
  }
  forks = share_pairs(users, kMostSlots);

  for (const auto& [second_half, key] : second_keys) {
    size_t count = 0;
    for (size_t i = 0; i < users.size(); ++i) {
      if (!users[i][second_half]) continue;
      const auto slot = static_cast<uint16_t>(i);
      if (count % 4 == 0) branches.push_back({slot, slot, slot, slot});
      branches.back()[count++ % 4] = slot;
    }
    rows.push_back({static_cast<uint16_t>(second_half % kQuarters),
                    static_cast<uint16_t>(second_half / kQuarters), key,
                    static_cast<uint32_t>(branches.size())});
  }
}

template struct Codebook<4>;
template struct Codebook<8>;

}  // namespace kconv
