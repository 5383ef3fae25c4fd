// The searches for types that round each weight by itself: symmetric, table and affine. Included
// once per target. docs/performance.md explains the method.
#if defined(KCONV_SCALE_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_SCALE_SEARCH_INL_H
#undef KCONV_SCALE_SEARCH_INL_H
#else
#define KCONV_SCALE_SEARCH_INL_H
#endif

#include "quant/block_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// A weight is scale * level + offset. A Levels type gives the level nearest to weight * inverse,
// and says whether there is an offset.
template <int kLow, int kHigh>
struct IntegerLevels {
  static constexpr bool kHasOffset = kLow == 0;
  static constexpr float kHighest = kHigh;
  static constexpr float kMiddle = (kLow + kHigh) / 2.0F;
  static HWY_INLINE Floats nearest(Floats weight, Floats inverse) {
    return nearest_integer(weight, inverse, kLow, kHigh);
  }
  static HWY_INLINE Words code(Floats level) { return to_words(level - splat(kLow)); }
};

struct Grid {
  Floats scale;
  Floats offset;

  static HWY_INLINE Grid of(Floats scale) { return {scale, splat(0)}; }
};

// Over a run that was rounded to a grid: the sums of cost times these products of its levels q and
// its residuals r. Sums of residuals keep their precision where one column outweighs the rest.
struct Sums {
  Floats rr, rq, qq;
  Floats r, q;  // only an offset needs these

  // Not member initializers, since GCC compiles an implicit constructor for the baseline target.
  static HWY_INLINE Sums zero() { return {splat(0), splat(0), splat(0), splat(0), splat(0)}; }
  HWY_INLINE void add(Floats cost, Floats level, Floats residual) {
    const Floats costly_residual = cost * residual;
    const Floats costly_level = cost * level;
    *this = {fused(costly_residual, residual, rr), fused(costly_residual, level, rq),
             fused(costly_level, level, qq), r + costly_residual, q + costly_level};
  }
  HWY_INLINE Sums without_offset() const { return {rr, rq, qq, splat(0), splat(0)}; }
  // For levels that are `scale` times these.
  HWY_INLINE Sums scaled(Floats scale) const {
    return {rr, rq * scale, qq * scale * scale, r, q * scale};
  }
  HWY_INLINE Sums operator+(const Sums& other) const {
    return {rr + other.rr, rq + other.rq, qq + other.qq, r + other.r, q + other.q};
  }
};

// Sums that the caller does not use cost nothing. Two sets halve the chains of additions.
template <class Levels, size_t kWeights, bool kIsFlat>
HWY_INLINE Sums round_run(Run<kWeights, kIsFlat> run, const Grid& grid, Floats* levels = nullptr) {
  const Floats inverse = ratio(splat(1), grid.scale);
  std::array<Sums, 2> sums{Sums::zero(), Sums::zero()};
#pragma GCC unroll 2
  for (size_t pair = 0; pair < kWeights; pair += 2) {
#pragma GCC unroll 2
    for (size_t side = 0; side < 2; ++side) {
      const size_t i = pair + side;
      const Floats weight = Levels::kHasOffset ? run.weights[i] - grid.offset : run.weights[i];
      const Floats level = Levels::nearest(weight, inverse);
      sums[side].add(run.cost(i), level, fused_less(level, grid.scale, weight));
      if (levels != nullptr) levels[i] = level;
    }
  }
  return sums[0] + sums[1];
}

// The same, but each weight hands its error on before the next is rounded. Only `rr` is summed,
// since a grid cannot be refitted afterwards. The rounding that is given `levels` is the final one.
template <class Levels, size_t kWeights>
HWY_NOINLINE Sums round_run(const CarriedRun<kWeights>& run, const Grid& grid,
                            Floats* levels = nullptr) {
  const Floats inverse = ratio(splat(1), grid.scale);
  std::array<Floats, kWeights> targets;
#pragma GCC unroll 32
  for (size_t i = 0; i < kWeights; ++i) targets[i] = run.weights[i] - grid.offset;
  Sums sums = Sums::zero();
#pragma GCC unroll 32
  for (size_t i = 0; i < kWeights; ++i) {
    const Floats level = Levels::nearest(targets[i], inverse);
    const Floats error = fused_less(level, grid.scale, targets[i]);
    sums.rr = fused(run.costs[i] * error, error, sums.rr);
    run.hand_on(i, error, targets);
    if (levels == nullptr) continue;
    levels[i] = level;
    run.errors[i] = error;
  }
  return sums;
}

// Rounds a run whose scale and offset are F16s of its own. What made `fitted` best was partly luck,
// which carrying upsets, so a few grids around it are tried.
template <class Levels, size_t kWeights>
HWY_INLINE Grid round_carried(const CarriedRun<kWeights>& run, const Grid& fitted, Floats* levels) {
  const Floats middle = splat(Levels::kHasOffset ? Levels::kMiddle : 0);
  Grid best = fitted;
  Floats best_error = infinite();
  for (const float growth : {1.0F, 1.025F, 0.975F}) {
    const Floats scale = nearest_f16(fitted.scale * splat(growth));
    const Grid grid{scale, nearest_f16(fused(fitted.scale - scale, middle, fitted.offset))};
    const Floats error = round_run<Levels>(run, grid).rr;
    best = {choose(error < best_error, grid.scale, best.scale),
            choose(error < best_error, grid.offset, best.offset)};
    best_error = hn::Min(error, best_error);
  }
  round_run<Levels>(run, best, levels);
  return best;
}

struct Extremes {
  Floats low, high;
  Floats cost;  // of the whole run

  template <size_t kWeights, bool kIsFlat>
  static HWY_INLINE Extremes of(Run<kWeights, kIsFlat> run) {
    Extremes ends{run.weights[0], run.weights[0], run.cost(0)};
    for (size_t i = 1; i < kWeights; ++i) {
      ends = {hn::Min(ends.low, run.weights[i]), hn::Max(ends.high, run.weights[i]),
              ends.cost + run.cost(i)};
    }
    // Targets disagree on which zero is the smaller. Adding +0 leaves only that one.
    return {ends.low + splat(0), ends.high + splat(0), ends.cost};
  }
  HWY_INLINE Floats peak() const { return choose(high > hn::Neg(low), high, low); }
};

// The best real grid so far for a run.
struct Fit {
  Grid grid;
  Floats error;
  Floats qq;  // as in Sums
  Floats q;

  static HWY_INLINE Fit none() { return {{splat(0), splat(0)}, infinite(), splat(0), splat(0)}; }
  HWY_INLINE void consider(const Grid& other, Floats other_error, const Sums& sums) {
    const Mask better = other_error < error;
    *this = {{choose(better, other.scale, grid.scale), choose(better, other.offset, grid.offset)},
             choose(better, other_error, error),
             choose(better, sums.qq, qq),
             choose(better, sums.q, q)};
  }
};

// Rounds to `scale`, and refits it to those levels by least squares.
template <class Levels, size_t kWeights, bool kIsFlat>
HWY_INLINE void try_scale(Run<kWeights, kIsFlat> run, Floats scale, Fit& fit) {
  const Sums sums = round_run<Levels>(run, Grid::of(scale));
  const Floats change = ratio(sums.rq, sums.qq);
  fit.consider(Grid::of(scale + change), fused_less(change, sums.rq, sums.rr),
               sums.without_offset());
}

// Each start is the position at which the weight of largest magnitude lands. The best fit is then
// rounded and refitted `refits` times more.
struct SymmetricTrials {
  std::span<const float> starts;
  int refits = 0;
};

template <class Levels, size_t kWeights, bool kIsFlat>
HWY_NOINLINE Fit fit_symmetric(Run<kWeights, kIsFlat> run, const SymmetricTrials& trials) {
  const Floats peak = Extremes::of(run).peak();
  Fit fit = Fit::none();
  for (size_t i = 0; i < trials.starts.size() + trials.refits; ++i) {
    try_scale<Levels>(
        run, i < trials.starts.size() ? peak * splat(1 / trials.starts[i]) : fit.grid.scale, fit);
  }
  return fit;
}

// Of two terms u and v that are fitted together by least squares, the change to v's coefficient.
// The ridge decides where the terms are nearly proportional and the determinant would be noise.
HWY_INLINE Floats second_change(Floats uu, Floats uv, Floats vv, Floats ru, Floats rv) {
  const Floats ridge = splat(1 + 0x1p-18F);
  const Floats slope = ratio(uv, uu * ridge);
  return ratio(fused_less(slope, ru, rv), fused_less(slope, uv, vv * ridge));
}

// Rounds to `grid`, and refits its scale and offset together.
template <class Levels, size_t kWeights, bool kIsFlat>
HWY_INLINE void try_grid(Run<kWeights, kIsFlat> run, const Grid& grid, Floats cost,
                         float largest_offset, Fit& fit) {
  const Sums sums = round_run<Levels>(run, grid);
  const Floats offset = hn::Min(grid.offset + second_change(sums.qq, sums.q, cost, sums.rq, sums.r),
                                splat(largest_offset)) +
                        splat(0);
  const Floats shift = offset - grid.offset;
  const Floats along = fused_less(shift, sums.q, sums.rq);
  const Floats change = ratio(along, sums.qq);
  const Floats shifted_error = fused_less(shift, fused_less(shift, cost, sums.r + sums.r), sums.rr);
  fit.consider({grid.scale + change, offset}, fused_less(change, along, shifted_error), sums);
}

// How many steps the smallest and the largest weight fall outside the levels.
struct Overhang {
  float low, high;
};

// Adds the starts that find the grid of weights that were once INT4, as Kimi K2's are. A run of
// those mostly spans 12 to 15 of its steps.
template <int kBits, size_t kCount>
constexpr std::array<Overhang, kCount + 4> with_int4_grids(
    const std::array<Overhang, kCount>& usual) {
  std::array<Overhang, kCount + 4> starts{};
  std::copy(usual.begin(), usual.end(), starts.begin());
  // With four bits the span of 15 is a usual start, which leaves room for 11.
  for (int i = 0; i < 4; ++i) starts[kCount + i] = {0, static_cast<float>(-1 - i * (kBits - 3))};
  return starts;
}

struct AffineTrials {
  std::span<const Overhang> starts;
  int refits = 0;
};

template <class Levels, size_t kWeights, bool kIsFlat>
HWY_NOINLINE Fit fit_affine(Run<kWeights, kIsFlat> run, const Extremes& ends, float largest_offset,
                            const AffineTrials& trials) {
  const Floats low = hn::Min(ends.low, splat(largest_offset));
  const auto grid_for = [&](Overhang start) {
    const Floats scale = (ends.high - low) * splat(1 / (Levels::kHighest + start.low + start.high));
    return Grid{scale, fused(scale, splat(start.low), low)};
  };
  Fit fit = Fit::none();
  for (size_t i = 0; i < trials.starts.size() + trials.refits; ++i) {
    try_grid<Levels>(run, i < trials.starts.size() ? grid_for(trials.starts[i]) : fit.grid,
                     ends.cost, largest_offset, fit);
  }
  return fit;
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
