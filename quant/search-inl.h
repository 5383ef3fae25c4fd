// The searches for a sub-block's scale that the block encoders share. Included once per target.
//
// Each vector lane holds one sub-block, so every sum runs over that sub-block's weights in order,
// whatever the vector width, and no lane ever talks to another. All searches minimise plain
// squared error.
#if defined(KCONV_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_SEARCH_INL_H
#undef KCONV_SEARCH_INL_H
#else
#define KCONV_SEARCH_INL_H
#endif

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "quant/bytes.h"
#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

inline constexpr size_t kBatchSubBlocks = kMaxLanes;
using PerSubBlock = std::array<float, kBatchSubBlocks>;

// A weight is `scale * code + offset`, with `code` an integer in [lowest, highest].
struct CodeRange {
  float lowest;
  float highest;
};

struct Grids {
  PerSubBlock scale{};
  PerSubBlock offset{};
};

HWY_INLINE Floats lanes_at(const PerSubBlock& values, size_t first) {
  return hn::LoadU(kFloats, &values[first]);
}

// a / b, or 0 where b is far too small for any block type to tell from zero.
HWY_INLINE Floats ratio(Floats a, Floats b) {
  const auto usable = hn::Gt(hn::Abs(b), splat(0x1p-60F));
  return hn::IfThenElseZero(usable, hn::Div(a, hn::IfThenElse(usable, b, splat(1))));
}

HWY_INLINE Floats nearest_code(Floats position, CodeRange range) {
  // Floats from 2^23 to 2^24 are the integers, so adding this and taking it away again rounds.
  const Floats integral = splat(0x1.8p23F);
  const Floats clamped = hn::Min(hn::Max(position, splat(range.lowest)), splat(range.highest));
  return hn::Sub(hn::Add(clamped, integral), integral);
}

// Sixteen consecutive sub-blocks of kWeights weights each.
template <size_t kWeights>
class Batch {
 public:
  static constexpr size_t kTotalWeights = kWeights * kBatchSubBlocks;
  using Codes = std::array<uint8_t, kTotalWeights>;

  HWY_INLINE explicit Batch(const float* weights) : weights_(weights) {
    for (size_t i = 0; i < kWeights; ++i) {
      for (size_t s = 0; s < kBatchSubBlocks; ++s) columns_[i][s] = weights[s * kWeights + i];
    }
  }

  // For codes around zero. Each trial maps the weight of largest magnitude to `lowest + shift`,
  // rounds, and refits the scale to those codes by least squares.
  HWY_INLINE PerSubBlock fit_symmetric(CodeRange range, std::span<const float> shifts) const {
    PerSubBlock scales;
    for (size_t first = 0; first < kBatchSubBlocks; first += hn::Lanes(kFloats)) {
      const Extremes ends = extremes(first);
      const Floats peak = hn::IfThenElse(hn::Gt(ends.high, hn::Neg(ends.low)), ends.high, ends.low);
      const Floats per_peak = ratio(splat(1), peak);
      Floats best_scale = splat(0);
      Floats best_gain = splat(0);
      for (const float shift : shifts) {
        const Floats inverse = hn::Mul(per_peak, splat(range.lowest + shift));
        const Sums sums = round_and_sum(first, inverse, splat(0), range);
        const Floats scale = ratio(sums.code_weight, sums.code_code);
        const Floats gain = hn::Mul(scale, sums.code_weight);
        best_scale = hn::IfThenElse(hn::Gt(gain, best_gain), scale, best_scale);
        best_gain = hn::Max(gain, best_gain);
      }
      hn::StoreU(best_scale, kFloats, &scales[first]);
    }
    return scales;
  }

  // How many steps a trial lets the smallest and the largest weight fall outside the codes.
  struct Overhang {
    float low;
    float high;
  };

  // For codes from 0 to `highest` with an offset of at most `largest_offset`. Each trial rounds and
  // then refits scale and offset together; the best is rounded and refitted once more.
  HWY_INLINE Grids fit_affine(float highest, float largest_offset,
                              std::span<const Overhang> trials) const {
    Grids grids;
    for (size_t first = 0; first < kBatchSubBlocks; first += hn::Lanes(kFloats)) {
      const Extremes ends = extremes(first);
      const Floats low = hn::Min(ends.low, splat(largest_offset));
      const Floats per_span = ratio(splat(1), hn::Sub(ends.high, low));
      AffineFit best{splat(0), low, splat(std::numeric_limits<float>::lowest())};
      for (const Overhang trial : trials) {
        const Floats inverse = hn::Mul(per_span, splat(highest + trial.low + trial.high));
        const Floats bias = fused(hn::Neg(low), inverse, splat(-trial.low));
        best.improve(round_and_sum(first, inverse, bias, {0, highest}), ends.sum, largest_offset);
      }
      const Floats inverse = ratio(splat(1), best.scale);
      const Floats bias = hn::Mul(hn::Neg(best.offset), inverse);
      best.improve(round_and_sum(first, inverse, bias, {0, highest}), ends.sum, largest_offset);
      hn::StoreU(best.scale, kFloats, &grids.scale[first]);
      hn::StoreU(best.offset, kFloats, &grids.offset[first]);
    }
    return grids;
  }

  // The squared error of sub-blocks `first` and up when rounded to the given grids.
  HWY_INLINE Floats error(size_t first, Floats scale, Floats offset, CodeRange range) const {
    const Floats inverse = ratio(splat(1), scale);
    const Floats negated = hn::Neg(scale);
    Floats total = splat(0);
    for (const PerSubBlock& column : columns_) {
      const Floats weight = hn::Sub(lanes_at(column, first), offset);
      const Floats miss = fused(nearest_code(hn::Mul(weight, inverse), range), negated, weight);
      total = fused(miss, miss, total);
    }
    return total;
  }

  // Rounds every weight to its grid. The result is in weight order, and counts from `lowest`.
  HWY_INLINE Codes codes(const Grids& grids, CodeRange range) const {
    PerSubBlock inverses;
    for (size_t first = 0; first < kBatchSubBlocks; first += hn::Lanes(kFloats)) {
      hn::StoreU(ratio(splat(1), lanes_at(grids.scale, first)), kFloats, &inverses[first]);
    }
    Codes result;
    for (size_t i = 0; i < kTotalWeights; i += hn::Lanes(kFloats)) {
      const size_t s = i / kWeights;
      const Floats weight = hn::Sub(hn::LoadU(kFloats, weights_ + i), splat(grids.offset[s]));
      const Floats code = nearest_code(hn::Mul(weight, splat(inverses[s])), range);
      const auto stored = hn::ConvertTo(kInts, hn::Sub(code, splat(range.lowest)));
      hn::StoreU(hn::DemoteTo(kOctets, stored), kOctets, &result[i]);
    }
    return result;
  }

 private:
  struct Extremes {
    Floats low, high, sum;
  };
  struct Sums {
    Floats code, code_code, code_weight;
  };

  struct AffineFit {
    Floats scale, offset;
    Floats gain;  // the sum of squared weights, less the squared error

    HWY_INLINE void improve(const Sums& sums, Floats weight_sum, float largest_offset) {
      const Floats count = splat(kWeights);
      const Floats spread = fused(count, sums.code_code, hn::Neg(hn::Mul(sums.code, sums.code)));
      const Floats joint = fused(count, sums.code_weight, hn::Neg(hn::Mul(sums.code, weight_sum)));
      const Floats free_scale = ratio(joint, spread);
      const Floats free_offset =
          hn::Mul(fused(hn::Neg(free_scale), sums.code, weight_sum), splat(1.0F / kWeights));
      const Floats new_offset = hn::Min(free_offset, splat(largest_offset));
      const Floats along = fused(hn::Neg(new_offset), sums.code, sums.code_weight);
      const Floats new_scale = ratio(along, sums.code_code);
      const Floats offset_gain =
          hn::Mul(new_offset, fused(hn::Neg(count), new_offset, hn::Add(weight_sum, weight_sum)));
      const Floats new_gain = fused(new_scale, along, offset_gain);
      const auto better = hn::Gt(new_gain, gain);
      scale = hn::IfThenElse(better, new_scale, scale);
      offset = hn::IfThenElse(better, new_offset, offset);
      gain = hn::IfThenElse(better, new_gain, gain);
    }
  };

  HWY_INLINE Extremes extremes(size_t first) const {
    const Floats start = lanes_at(columns_[0], first);
    Extremes ends{start, start, splat(0)};
    for (const PerSubBlock& column : columns_) {
      const Floats weight = lanes_at(column, first);
      ends = {hn::Min(ends.low, weight), hn::Max(ends.high, weight), hn::Add(ends.sum, weight)};
    }
    // Targets disagree on which zero is the smaller. Adding +0 leaves only that one.
    return {hn::Add(ends.low, splat(0)), hn::Add(ends.high, splat(0)), ends.sum};
  }

  HWY_INLINE Sums round_and_sum(size_t first, Floats inverse, Floats bias, CodeRange range) const {
    Sums sums{splat(0), splat(0), splat(0)};
    for (const PerSubBlock& column : columns_) {
      const Floats weight = lanes_at(column, first);
      const Floats code = nearest_code(fused(weight, inverse, bias), range);
      sums = {hn::Add(sums.code, code), fused(code, code, sums.code_code),
              fused(code, weight, sums.code_weight)};
    }
    return sums;
  }

  const float* weights_;
  alignas(64) std::array<PerSubBlock, kWeights> columns_;
};

// Calls `encode` on each run of kWeights weights and its kBytes of output. A short last run is
// padded with zeros, which change nothing in the blocks before them.
template <size_t kWeights, size_t kBytes>
HWY_INLINE void for_each_batch(std::span<const float> in, MutableBytes out,
                               void (*encode)(const float*, uint8_t*)) {
  for (; in.size() >= kWeights; in = in.subspan(kWeights), out = out.subspan(kBytes)) {
    encode(in.data(), out.data());
  }
  if (in.empty()) return;
  std::array<float, kWeights> padded{};
  std::array<uint8_t, kBytes> blocks;
  std::copy(in.begin(), in.end(), padded.begin());
  encode(padded.data(), blocks.data());
  std::copy_n(blocks.begin(), out.size(), out.begin());
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
