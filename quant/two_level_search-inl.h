// The searches for blocks of 256 weights whose runs have scales that are small integers times one
// F16 unit. Included once per target.
#if defined(KCONV_TWO_LEVEL_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_TWO_LEVEL_SEARCH_INL_H
#undef KCONV_TWO_LEVEL_SEARCH_INL_H
#else
#define KCONV_TWO_LEVEL_SEARCH_INL_H
#endif

#include "quant/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Among subnormals the nearest F16 can be far too small, which would clip every large run, so those
// round away from zero.
HWY_INLINE Floats unit_near(Floats exact) {
  const Mask is_subnormal = hn::Abs(exact) < splat(0x1p-14F);
  return nearest_f16(exact +
                     hn::IfThenElseZero(is_subnormal, hn::CopySign(splat(0x1p-25F), exact)));
}

// A least-squares fit shrinks the weights, by the share of their energy that is lost as error. That
// bias is the same in every row, so it adds up in a model where noise would cancel. This gives the
// share to put back: enough to lower KL divergence, and too little to add much error.
HWY_INLINE Floats regrowth(Floats error, Floats energy, float most) {
  return hn::Min(splat(0.6F) * ratio(error, energy), splat(most));
}

// The units to try put the largest value at the last multiple, and then `spacing` further in each.
struct UnitTrials {
  int count;
  float spacing;
};

// The unit whose multiples from kLow to kHigh come nearest to `values`, where a miss costs its
// square times `stiffness`.
template <int kLow, int kHigh, size_t kCount>
HWY_INLINE Floats choose_unit(const std::array<Floats, kCount>& values,
                              const std::array<Floats, kCount>& stiffness, UnitTrials trials) {
  constexpr float kFarthest = -kLow > kHigh ? kLow : kHigh;
  Floats peak = values[0];  // Clang 19 turns |x| > 0 ? x : 0 into max(x, 0)
  for (const Floats value : values) peak = choose(hn::Abs(value) > hn::Abs(peak), value, peak);
  Floats best_unit = splat(0);
  Floats best_error = infinite();
  for (int trial = 0; trial < trials.count; ++trial) {
    const float inward = std::copysign(static_cast<float>(trial) * trials.spacing, kFarthest);
    const Floats unit = unit_near(peak * splat(1 / (kFarthest - inward)));
    const Floats inverse = ratio(splat(1), unit);
    Floats error = splat(0);
    for (size_t i = 0; i < kCount; ++i) {
      const Floats miss =
          fused_less(nearest_integer(values[i], inverse, kLow, kHigh), unit, values[i]);
      error = fused(miss * stiffness[i], miss, error);
    }
    best_unit = choose(error < best_error, unit, best_unit);
    best_error = hn::Min(error, best_error);
  }
  return best_unit;
}

// A weight is d * scale * level, with scales from -kHalfRange to kHalfRange - 1.
template <class Levels, size_t kRunWeights, int kHalfRange>
struct SymmetricRuns {
  static constexpr size_t kRuns = 256 / kRunWeights;

  struct Trials {
    SymmetricTrials runs;
    UnitTrials units;
    int multiples;  // of the unit, around each run's real scale
  };

  Floats d;
  std::array<Floats, kRuns> scales;
  std::array<Floats, 256> levels;

  HWY_INLINE SymmetricRuns(const Block<256>& block, const Trials& trials) {
    std::array<Floats, kRuns> stiffness;
    for (size_t s = 0; s < kRuns; ++s) {
      const Fit fit = fit_symmetric<Levels>(block.run<kRunWeights>(s), trials.runs);
      scales[s] = fit.grid.scale;
      stiffness[s] = fit.qq;
    }
    d = choose_unit<-kHalfRange, kHalfRange - 1>(scales, stiffness, trials.units);
    if (block.is_carried()) {
      carry_through(block, trials);
      return;
    }

    Sums total = Sums::zero();
    for (size_t s = 0; s < kRuns; ++s) {
      const Run run = block.run<kRunWeights>(s);
      scales[s] = best_multiple(run, ratio(scales[s], d), trials.multiples);
      const Sums sums = round_run<Levels>(run, Grid::of(d * scales[s]), &levels[s * kRunWeights]);
      total = total + sums.scaled(scales[s]);
    }
    d = nearest_f16(d + ratio(total.rq, total.qq));
  }

 private:
  // The earlier runs' errors have moved each run's weights, so it is fitted again.
  HWY_NOINLINE void carry_through(const Block<256>& block, const Trials& trials) {
    for (size_t s = 0; s < kRuns; ++s) {
      const CarriedRun run = block.carry_to_run<kRunWeights>(s);
      const Floats real = ratio(fit_symmetric<Levels>(run, trials.runs).grid.scale, d);
      scales[s] = best_multiple(run, real, trials.multiples + 1);
      round_run<Levels>(run, Grid::of(d * scales[s]), &levels[s * kRunWeights]);
    }
  }

  // The nearest is not always best, so its neighbours are tried against the true error.
  template <class AnyRun>
  HWY_INLINE Floats best_multiple(const AnyRun& run, Floats real, int count) const {
    Floats best = splat(0);
    Floats best_error = infinite();
    for (int trial = 0; trial < count; ++trial) {
      const float step = static_cast<float>(2 * trial + 1 - count) / 2;
      const Floats multiple = nearest_integer(real + splat(step), -kHalfRange, kHalfRange - 1);
      const Floats error = round_run<Levels>(run, Grid::of(d * multiple)).rr;
      best = choose(error < best_error, multiple, best);
      best_error = hn::Min(error, best_error);
    }
    return best;
  }
};

// A weight is d * scale * level - dmin * minimum, with scales and minimums from 0 to kHigh.
template <class Levels, size_t kRunWeights, int kHigh>
struct AffineRuns {
  static constexpr size_t kRuns = 256 / kRunWeights;

  // From a run's real scale and minimum to a pair of multiples, before rounding.
  struct Step {
    float scale, minimum;
  };
  struct Trials {
    AffineTrials runs;
    UnitTrials units;
    std::span<const Step> multiples;
    float most_regrowth = 0;
  };

  Floats d;
  Floats dmin;
  std::array<Floats, kRuns> scales;
  std::array<Floats, kRuns> minimums;
  std::array<Floats, 256> levels;

  HWY_INLINE AffineRuns(const Block<256>& block, const Trials& trials) {
    std::array<Pivot, kRuns> pivots;
    std::array<Floats, kRuns> costs;
    std::array<Floats, kRuns> stiffness;
    for (size_t s = 0; s < kRuns; ++s) {
      const Run run = block.run<kRunWeights>(s);
      const Extremes ends = Extremes::of(run);
      const Fit fit = fit_affine<Levels>(run, ends, 0, trials.runs);
      pivots[s] = Pivot::of(fit, ends);
      scales[s] = hn::Max(fit.grid.scale, splat(0));
      costs[s] = ends.cost;
      stiffness[s] = fused_less(pivots[s].level, fit.q, fit.qq);
    }
    d = choose_unit<0, kHigh>(scales, stiffness, trials.units);
    for (size_t s = 0; s < kRuns; ++s) {
      scales[s] = ratio(scales[s], d);
      minimums[s] =
          hn::Max(pivots[s].minimum_for(d * nearest_integer(scales[s], 0, kHigh)), splat(0));
    }
    dmin = choose_unit<0, kHigh>(minimums, costs, trials.units);
    if (block.is_carried()) {
      carry_through(block, trials);
      return;
    }
    for (size_t s = 0; s < kRuns; ++s) {
      choose_multiples(block.run<kRunWeights>(s), s, pivots[s], trials.multiples);
    }
    round_and_refit(block, costs, trials.most_regrowth);
  }

 private:
  // A run's mean level and weight. Whatever its scale, the best grid passes through this point.
  struct Pivot {
    Floats level, weight;

    static HWY_INLINE Pivot of(const Fit& fit, const Extremes& ends) {
      const Floats mean_level = ratio(fit.q, ends.cost);
      return {mean_level, fused(mean_level, fit.grid.scale, fit.grid.offset)};
    }

    HWY_INLINE Floats minimum_for(Floats scale) const {
      return hn::Neg(fused_less(level, scale, weight));
    }
  };

  HWY_INLINE Grid grid_of(Floats scale, Floats minimum) const {
    return {d * scale, hn::Neg(dmin * minimum)};
  }

  // As for symmetric runs.
  HWY_NOINLINE void carry_through(const Block<256>& block, const Trials& trials) {
    for (size_t s = 0; s < kRuns; ++s) {
      const CarriedRun run = block.carry_to_run<kRunWeights>(s);
      const Extremes ends = Extremes::of(run);
      const Fit fit = fit_affine<Levels>(run, ends, 0, trials.runs);
      scales[s] = ratio(hn::Max(fit.grid.scale, splat(0)), d);
      choose_multiples(run, s, Pivot::of(fit, ends), trials.multiples);
      round_run<Levels>(run, grid_of(scales[s], minimums[s]), &levels[s * kRunWeights]);
    }
  }

  // Rounding each alone is not best, so the neighbours are tried against the true error.
  template <class AnyRun>
  HWY_INLINE void choose_multiples(const AnyRun& run, size_t s, const Pivot& pivot,
                                   std::span<const Step> steps) {
    const Floats real_scale = scales[s];
    const Floats per_dmin = ratio(splat(1), dmin);
    Floats best_error = infinite();
    for (const Step step : steps) {
      const Floats scale = nearest_integer(real_scale + splat(step.scale), 0, kHigh);
      const Floats minimum = nearest_integer(
          fused(pivot.minimum_for(d * scale), per_dmin, splat(step.minimum)), 0, kHigh);
      const Floats error = round_run<Levels>(run, grid_of(scale, minimum)).rr;
      scales[s] = choose(error < best_error, scale, scales[s]);
      minimums[s] = choose(error < best_error, minimum, minimums[s]);
      best_error = hn::Min(error, best_error);
    }
  }

  // With u = scale * level and v = minimum, a weight is d * u - dmin * v.
  HWY_INLINE void round_and_refit(const Block<256>& block, const std::array<Floats, kRuns>& costs,
                                  float most_regrowth) {
    Floats uu = splat(0);
    Floats uv = splat(0);
    Floats vv = splat(0);
    Floats ru = splat(0);
    Floats rv = splat(0);
    Floats rr = splat(0);
    for (size_t s = 0; s < kRuns; ++s) {
      const Sums sums = round_run<Levels>(
          block.run<kRunWeights>(s), grid_of(scales[s], minimums[s]), &levels[s * kRunWeights]);
      uu = fused(scales[s] * scales[s], sums.qq, uu);
      uv = fused(scales[s] * minimums[s], sums.q, uv);
      vv = fused(minimums[s] * minimums[s], costs[s], vv);
      ru = fused(scales[s], sums.rq, ru);
      rv = fused(minimums[s], sums.r, rv);
      rr = rr + sums.rr;
    }
    const Floats energy = d * d * uu - splat(2) * d * dmin * uv + dmin * dmin * vv;
    const Floats growth = splat(1) + regrowth(rr, hn::Abs(energy), most_regrowth);
    // dmin is rounded first, and d makes up for that where it can.
    const Floats new_dmin = nearest_f16((dmin - second_change(uu, uv, vv, ru, rv)) * growth);
    d = nearest_f16((d + ratio(fused(new_dmin / growth - dmin, uv, ru), uu)) * growth);
    dmin = new_dmin;
  }
};

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
