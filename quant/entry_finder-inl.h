// The search of a whole codebook at one scale. Included once per target.
#if defined(KCONV_ENTRY_FINDER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_ENTRY_FINDER_INL_H
#undef KCONV_ENTRY_FINDER_INL_H
#else
#define KCONV_ENTRY_FINDER_INL_H
#endif

#include "quant/codebook.h"
#include "quant/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Finds the entry of least cost among all of a codebook's, in each lane.
template <size_t kWidth>
class EntryFinder {
 public:
  using Book = Codebook<kWidth>;

  // The key of the entry for which scale * level + offset is nearest to the run. Costs are compared
  // to within 1%.
  static HWY_NOINLINE Words find(const Book& book, Run<kWidth> run, const Grid& grid) {
    PerLevel values;
    for (size_t level = 0; level < Book::kLevels; ++level) {
      values[level] = fused(grid.scale, splat(book.levels[level]), grid.offset);
    }

    // Costs are not negative, so their bits order as integers do. A slot gives up its lowest bits
    // to its half's key, which the least of several then carries along for nothing.
    std::array<Words, Book::kMostSlots> slots;
    const QuarterCosts first = quarter_costs(run, 0, values);
    const QuarterCosts second = quarter_costs(run, 1, values);
#pragma GCC unroll 81
    for (size_t i = 0; i < Book::kHalves; ++i) {
      const Words bits = hn::BitCast(kWords, first[i % kQuarters] + second[i / kQuarters]);
      slots[i] = hn::OrAnd(splat_word(half_key(i)), bits, splat_word(~kHalfMask));
    }
    Words* next = &slots[Book::kHalves];
    for (const auto [a, b] : book.forks) *next++ = hn::Min(slots[a], slots[b]);

    const QuarterCosts third = quarter_costs(run, 2, values);
    const QuarterCosts fourth = quarter_costs(run, 3, values);
    Words best_cost = splat_word(UINT32_MAX);
    const auto* branch = book.branches.data();
    for (const auto& row : book.rows) {
      Words least = splat_word(UINT32_MAX);
      do {
        const auto [a, b, c, d] = *branch;
        least = hn::Min(least, hn::Min(hn::Min(slots[a], slots[b]), hn::Min(slots[c], slots[d])));
      } while (++branch != book.branches.data() + row.end_branch);
      const Words cost = hn::BitCast(
          kWords, hn::BitCast(kFloats, least) + (third[row.third] + fourth[row.fourth]));
      const Words key = hn::OrAnd(splat_word(row.key), least, splat_word(kHalfMask));
      best_cost = hn::Min(best_cost, hn::OrAnd(key, cost, splat_word(~kKeyMask)));
    }
    return best_cost & splat_word(kKeyMask);
  }

  static HWY_INLINE Floats level_at(const Book& book, Words key, size_t i) {
    const Words number = hn::ShiftRightSame(key, static_cast<int>(Book::kLevelBits * i));
    return look_up<Book::kLevels>(book.levels, number & splat_word((1U << Book::kLevelBits) - 1));
  }

  static HWY_INLINE Words code_of(const Book& book, Words key) {
    std::array<uint32_t, kLanes> lanes;
    hn::StoreU(key, kWords, lanes.data());
    for (uint32_t& lane : lanes) lane = book.codes[lane];
    return hn::LoadU(kWords, lanes.data());
  }

 private:
  static constexpr size_t kQuarters = Book::kQuarters;
  static constexpr uint32_t kHalfMask = (1U << Book::kHalfBits) - 1;
  static constexpr uint32_t kKeyMask = (1U << 2 * Book::kHalfBits) - 1;
  using QuarterCosts = std::array<Floats, kQuarters>;

  static constexpr uint32_t half_key(size_t number) {
    return kWidth == 4 ? number
                       : number % 3 | number / 3 % 3 << 2 | number / 9 % 3 << 4 | number / 27 << 6;
  }

  using PerLevel = std::array<Floats, Book::kLevels>;

  // Less what no choice can avoid. For a column that outweighs the rest, that would leave no
  // precision to choose the others' levels by.
  static HWY_INLINE PerLevel level_costs(Run<kWidth> run, size_t i, const PerLevel& values) {
    PerLevel costs;
    Floats least = infinite();
#pragma GCC unroll 8
    for (size_t level = 0; level < Book::kLevels; ++level) {
      const Floats miss = run.weights[i] - values[level];
      costs[level] = miss * miss;
      least = level == 0 ? costs[0] : hn::Min(least, costs[level]);
    }
#pragma GCC unroll 8
    for (Floats& cost : costs) cost = (cost - least) * run.costs[i];
    return costs;
  }

  static HWY_INLINE QuarterCosts quarter_costs(Run<kWidth> run, size_t quarter,
                                               const PerLevel& values) {
    if constexpr (kWidth == 4) {
      return level_costs(run, quarter, values);
    } else {
      const auto early = level_costs(run, 2 * quarter, values);
      const auto late = level_costs(run, 2 * quarter + 1, values);
      QuarterCosts costs;
#pragma GCC unroll 9
      for (size_t i = 0; i < kQuarters; ++i) costs[i] = early[i % 3] + late[i / 3];
      return costs;
    }
  }
};

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
