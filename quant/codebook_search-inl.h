// The search for the types that choose several weights at once from a codebook. Included once per
// target. docs/performance.md explains the method.
#if defined(KCONV_CODEBOOK_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_CODEBOOK_SEARCH_INL_H
#undef KCONV_CODEBOOK_SEARCH_INL_H
#else
#define KCONV_CODEBOOK_SEARCH_INL_H
#endif

#include "quant/entry_finder-inl.h"
#include "quant/two_level_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// What a type stores for every eight weights besides their entries.
enum class Extra : uint8_t {
  kSigns,
  kEvenSigns,    // an even number of them are negative
  kShift,        // all levels move by an eighth, up or down
  kSharedShift,  // the same way throughout a run
};

struct CodebookRules {
  size_t width;
  size_t run_weights;
  int largest_scale;  // a run's scale is an odd number up to this
  float unit;         // times d times this
  Extra extra;
  float typical_level;  // where a run's typical weight is best put; see first_guess()
  int trials;           // of scales for each run
  float most_regrowth;  // about the type's usual relative squared error
};

// A block's d, and for each run its scale, entries and extras.
template <CodebookRules kRules>
class CodebookRuns {
 public:
  static constexpr size_t kWidth = kRules.width;
  static constexpr size_t kRunWeights = kRules.run_weights;
  static constexpr size_t kRuns = 256 / kRunWeights;
  using Finder = EntryFinder<kWidth>;
  static_assert(2 * kRules.trials <= kRules.largest_scale + 1);

  HWY_INLINE CodebookRuns(const Codebook<kWidth>& book, const Block<256>& block) : book_(book) {
    std::array<Floats, kRuns> guesses;
    Floats largest = splat(0);
    for (size_t s = 0; s < kRuns; ++s) {
      guesses[s] = first_guess(block.run<kRunWeights>(s));
      largest = hn::Max(largest, guesses[s]);
    }
    // The largest run needs room to search upward too.
    const Floats step = unit_near(largest * splat(1.12F / (kRules.largest_scale * kRules.unit))) *
                        splat(kRules.unit);

    if (block.is_carried()) {
      carry_through(block, step);
      return;
    }

    Sums total = Sums::zero();
    for (size_t s = 0; s < kRuns; ++s) {
      search_run(block.run<kRunWeights>(s), step, ratio(guesses[s], step), choices_[s]);
      total = total + choices_[s].sums.scaled(choices_[s].scale);
    }
    const Floats fitted = step + ratio(total.rq, total.qq);
    const Floats growth =
        splat(1) + regrowth(total.rr, total.qq * step * step, kRules.most_regrowth);
    d_ = nearest_f16(fitted * growth * splat(1 / kRules.unit));
  }

  HWY_INLINE Floats d() const { return d_; }
  // (scale - 1) / 2.
  HWY_INLINE Words scale_code(size_t run) const {
    return hn::ShiftRight<1>(to_words(choices_[run].scale));
  }
  HWY_INLINE Words entry_code(size_t entry) const {
    return Finder::code_of(
        book_, choices_[entry / kEntries].keys[entry % kEntries] & splat_word(kDownBit - 1));
  }
  // Of eight weights: a bit for each that is negative, or 1 if they shift down.
  HWY_INLINE Words extra(size_t group) const {
    return hn::ShiftRight<16>(choices_[group / kGroups].keys[group % kGroups * kGroupEntries]);
  }

 private:
  static constexpr size_t kEntries = kRunWeights / kWidth;
  static constexpr size_t kGroups = kRunWeights / 8;
  static constexpr size_t kGroupEntries = 8 / kWidth;
  static constexpr bool kShifts =
      kRules.extra == Extra::kShift || kRules.extra == Extra::kSharedShift;
  // A group's extra lies above the key of its first entry.
  static constexpr uint32_t kDownBit = 1U << 16;

  template <size_t kCount>
  struct Choice {
    Floats scale;
    Sums sums;
    std::array<Words, kCount> keys;

    // Returns where it was better.
    HWY_INLINE Mask consider(const Choice& other) {
      const Mask better = other.sums.rr < sums.rr;
      scale = choose(better, other.scale, scale);
      sums = {choose(better, other.sums.rr, sums.rr), choose(better, other.sums.rq, sums.rq),
              choose(better, other.sums.qq, sums.qq), splat(0), splat(0)};
      for (size_t i = 0; i < kCount; ++i) keys[i] = choose(better, other.keys[i], keys[i]);
      return better;
    }
  };
  using RunChoice = Choice<kEntries>;

  // The typical weight is a mean in which large weights have more say, the more so the finer the
  // levels are. That holds for a run with an outlier as well as for a Gaussian one.
  static HWY_INLINE Floats first_guess(Run<kRunWeights> run) {
    const Floats peak = hn::Abs(Extremes::of(run).peak());
    const Floats inverse = ratio(splat(1), peak);
    Floats total = splat(0);
    Floats sum = splat(0);
    for (size_t i = 0; i < kRunWeights; ++i) {
      const Floats size = hn::Abs(run.weights[i]) * inverse;
      Floats say = run.costs[i];
      for (int power = 0; power < (kWidth == 8 ? 2 : 5); ++power) say = say * size;
      total = total + say;
      sum = fused(say, size, sum);
    }
    return ratio(sum, total) * peak * splat(1 / kRules.typical_level);
  }

  // Entries hold magnitudes. Where a sign must be wrong, it is that of the weight that loses least
  // by it, whose target is then negative.
  static HWY_INLINE Words take_signs(Run<8> group, Floats* targets) {
    Words signs = splat_word(0);
    Mask is_odd = hn::FirstN(kFloats, 0);
    Floats least_loss = infinite();
    Words weakest = splat_word(0);
    for (size_t i = 0; i < 8; ++i) {
      const Mask is_negative = group.weights[i] < splat(0);
      signs = choose(is_negative, signs | splat_word(1U << i), signs);
      is_odd = hn::Xor(is_odd, is_negative);
      targets[i] = hn::Abs(group.weights[i]);
      const Floats loss = group.costs[i] * targets[i];
      weakest = choose(loss < least_loss, splat_word(1U << i), weakest);
      least_loss = hn::Min(loss, least_loss);
    }
    if (kRules.extra == Extra::kSigns) return signs;
    const Words flipped = choose(is_odd, weakest, splat_word(0));
    for (size_t i = 0; i < 8; ++i) {
      targets[i] = choose(hn::RebindMask(kFloats, hn::TestBit(flipped, splat_word(1U << i))),
                          hn::Neg(targets[i]), targets[i]);
    }
    return signs ^ flipped;
  }

  HWY_INLINE Choice<1> match(Run<kWidth> part, Floats scale, Words down) const {
    const Floats shift = kShifts ? choose(hn::RebindMask(kFloats, down == splat_word(0)),
                                          splat(0.125F), splat(-0.125F))
                                 : splat(0);
    const Words key = Finder::find(book_, part, {scale, scale * shift});
    Sums sums = Sums::zero();
#pragma GCC unroll 8
    for (size_t i = 0; i < kWidth; ++i) {
      const Floats level = Finder::level_at(book_, key, i) + shift;
      sums.add(part.costs[i], level, fused_less(level, scale, part.weights[i]));
    }
    return {scale, sums.without_offset(), {key | down}};
  }

  HWY_INLINE Choice<1> best_match(Run<kWidth> part, Floats scale, Words down) const {
    Choice<1> best = match(part, scale, down);
    if (kRules.extra == Extra::kShift) best.consider(match(part, scale, splat_word(kDownBit)));
    return best;
  }

  HWY_NOINLINE RunChoice try_scale(Run<kRunWeights> run, Floats step, Floats scale,
                                   Words down) const {
    RunChoice choice;
    choice.scale = scale;
    choice.sums = Sums::zero();
    for (size_t i = 0; i < kEntries; ++i) {
      const Choice<1> best =
          best_match({&run.weights[i * kWidth], &run.costs[i * kWidth]}, step * scale, down);
      choice.sums = choice.sums + best.sums;
      choice.keys[i] = best.keys[0];
    }
    return choice;
  }

  // Each group of eight hands its errors on before the next is matched.
  HWY_NOINLINE RunChoice try_scale(const CarriedRun<kRunWeights>& run, Floats step, Floats scale,
                                   Words down) const {
    RunChoice choice;
    choice.scale = scale;
    choice.sums = Sums::zero();
    Floats true_error = splat(0);
    std::array<Floats, kRunWeights> targets;
    std::copy_n(run.weights, kRunWeights, targets.begin());
    for (size_t group = 0; group < kGroups; ++group) {
      std::array<Floats, 8> costs;
      std::array<Floats, 8> magnitudes;
      for (size_t i = 0; i < 8; ++i) {
        costs[i] = splat(run.costs_in_eights[8 * group + i]);
      }
      const Floats* wanted = kShifts ? &targets[8 * group] : magnitudes.data();
      const Words signs = kShifts
                              ? splat_word(0)
                              : take_signs({&targets[8 * group], costs.data()}, magnitudes.data());
      for (size_t i = 0; i < kGroupEntries; ++i) {
        const Choice<1> best =
            best_match({&wanted[i * kWidth], &costs[i * kWidth]}, step * scale, down);
        choice.sums = choice.sums + best.sums;
        choice.keys[group * kGroupEntries + i] = best.keys[0] | hn::ShiftLeft<16>(signs);
      }
      true_error = true_error + hand_on_group(run, group, choice, step, targets);
    }
    choice.sums.rr = true_error;
    return choice;
  }

  // Leaves the group's errors with the run, and returns their cost.
  HWY_INLINE Floats hand_on_group(const CarriedRun<kRunWeights>& run, size_t group,
                                  const RunChoice& choice, Floats step,
                                  std::array<Floats, kRunWeights>& targets) const {
    Floats cost = splat(0);
    for (size_t i = 8 * group; i < 8 * group + 8; ++i) {
      const Words key = choice.keys[i / kWidth];
      const Floats level = Finder::level_at(book_, key, i % kWidth);
      const Mask has_bit = hn::RebindMask(
          kFloats, hn::TestBit(key, splat_word(kShifts ? kDownBit : kDownBit << i % 8)));
      const Floats value = kShifts ? level + choose(has_bit, splat(-0.125F), splat(0.125F))
                                   : choose(has_bit, hn::Neg(level), level);
      const Floats error = fused_less(value, step * choice.scale, targets[i]);
      cost = fused(run.costs[i] * error, error, cost);
      run.hand_on(i, error, targets);
      run.errors[i] = error;
    }
    return cost;
  }

  HWY_NOINLINE void carry_through(const Block<256>& block, Floats step) {
    d_ = step * splat(1 / kRules.unit);
    for (size_t s = 0; s < kRuns; ++s) {
      const CarriedRun run = block.carry_to_run<kRunWeights>(s);
      walk_scales(run, step, ratio(first_guess(run), step), choices_[s]);
      std::array<Floats, kRunWeights> targets;
      std::copy_n(run.weights, kRunWeights, targets.begin());
      for (size_t group = 0; group < kGroups; ++group) {
        hand_on_group(run, group, choices_[s], step, targets);
      }
    }
  }

  HWY_INLINE void search_run(Run<kRunWeights> run, Floats step, Floats guess,
                             RunChoice& best) const {
    if constexpr (kShifts) {
      walk_scales(run, step, guess, best);
    } else {
      std::array<Floats, kRunWeights> magnitudes;
      std::array<Words, kGroups> signs;
      for (size_t i = 0; i < kGroups; ++i) {
        signs[i] = take_signs({&run.weights[8 * i], &run.costs[8 * i]}, &magnitudes[8 * i]);
      }
      walk_scales(Run<kRunWeights>{magnitudes.data(), run.costs}, step, guess, best);
      for (size_t i = 0; i < kGroups; ++i) {
        best.keys[i * kGroupEntries] = best.keys[i * kGroupEntries] | hn::ShiftLeft<16>(signs[i]);
      }
    }
  }

  template <class AnyRun>
  HWY_INLINE void walk_scales(const AnyRun& run, Floats step, Floats guess, RunChoice& best) const {
    const Floats top = splat(kRules.largest_scale);
    const Floats start = fused(nearest_integer(fused(guess, splat(0.5F), splat(-0.5F)), 0,
                                               (kRules.largest_scale - 1) / 2.0F),
                               splat(2), splat(1));
    Words down = splat_word(0);
    best = try_scale(run, step, start, down);
    if (kRules.extra == Extra::kSharedShift) {
      down = choose(best.consider(try_scale(run, step, start, splat_word(kDownBit))),
                    splat_word(kDownBit), down);
    }

    // The scales tried are consecutive, and grow on the side where the best fit so far points.
    Floats low = start;
    Floats high = start;
    for (int trial = 1; trial < kRules.trials; ++trial) {
      const Floats aim = best.scale + ratio(best.sums.rq, best.sums.qq * step);
      const Mask rises = hn::Or(hn::And(aim + aim > low + high, high < top), low == splat(1));
      high = choose(rises, high + splat(2), high);
      low = choose(rises, low, low - splat(2));
      best.consider(try_scale(run, step, choose(rises, high, low), down));
    }
  }

  const Codebook<kWidth>& book_;
  Floats d_;
  std::array<RunChoice, kRuns> choices_;
};

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
