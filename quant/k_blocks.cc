#include "quant/k_blocks.h"

#include "quant/small_floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/k_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// The F16 unit in which `largest` is `steps` steps. Among subnormals the nearest F16 can be far too
// small, which would clip every large sub-block, so those round away from zero.
HWY_INLINE uint16_t unit_for(float largest, float steps) {
  const float exact = largest / steps + 0.0F;
  const uint16_t unit = to_f16_saturated(exact);
  const bool clips = std::abs(from_f16(unit)) < std::abs(exact) && std::abs(exact) < 0x1p-14F;
  return clips ? unit + 1 : unit;
}

// Q4_K and Q5_K: f16 d; f16 dmin; eight 6-bit scales and minimums in 12 bytes; 32 bytes of fifth
// bits if five bits; 128 bytes of nibbles. A weight is d * scale * code - dmin * minimum.
template <int kBits>
struct AffineKBlock {
  static constexpr size_t kFifthBitsAt = 16;
  static constexpr size_t kNibblesAt = kBits == 5 ? 48 : 16;
  static constexpr size_t kBytes = kNibblesAt + 128;
  static constexpr CodeRange kRange{0, (1 << kBits) - 1};
  static constexpr CodeRange kSixBits{0, 63};

  static void decode(Bytes in, std::span<float> out) {
    for (size_t b = 0; b < out.size() / 256; ++b) {
      const Bytes block = in.subspan(b * kBytes, kBytes);
      const float d = from_f16(load<uint16_t>(block.data()));
      const float dmin = from_f16(load<uint16_t>(&block[2]));
      const uint8_t* six = &block[4];
      for (size_t s = 0; s < 8; ++s) {
        const int scale = s < 4 ? six[s] & 63 : (six[s + 4] & 15) + 16 * (six[s - 4] >> 6);
        const int minimum = s < 4 ? six[s + 4] & 63 : (six[s + 4] >> 4) + 16 * (six[s] >> 6);
        const float step = d * static_cast<float>(scale);
        const float base = dmin * static_cast<float>(minimum);
        for (size_t j = 0; j < 32; j += hn::Lanes(kFloats)) {
          Words code = nibbles_at(&block[kNibblesAt + 32 * (s / 2) + j], 4 * (s % 2));
          if constexpr (kBits == 5) {
            code = hn::Or(code, hn::ShiftLeft<4>(bits_at(&block[kFifthBitsAt + j], s, 1)));
          }
          hn::StoreU(hn::Sub(hn::Mul(splat(step), to_floats(code)), splat(base)), kFloats,
                     &out[b * 256 + s * 32 + j]);
        }
      }
    }
  }

  // Turns real grids into multiples of `units`, in place, and returns the multiples. Rounding each
  // alone is not best, so the neighbours are tried against the true error.
  static HWY_INLINE Grids choose_multiples(const Batch<32>& batch, const Grids& units,
                                           Grids& grids) {
    Grids multiples;
    for (size_t first = 0; first < kBatchSubBlocks; first += hn::Lanes(kFloats)) {
      const Floats scale_unit = lanes_at(units.scale, first);
      const Floats offset_unit = lanes_at(units.offset, first);
      const Floats real_scale = lanes_at(grids.scale, first);
      const Floats real_offset = lanes_at(grids.offset, first);
      const Floats scale_centre = ratio(real_scale, scale_unit);
      Floats best_error = splat(std::numeric_limits<float>::infinity());
      Floats best_scale = splat(0);
      Floats best_minimum = splat(0);
      for (const float scale_step : {0.0F, -1.0F, 1.0F}) {
        const Floats scale = nearest_code(hn::Add(scale_centre, splat(scale_step)), kSixBits);
        const Floats step = hn::Mul(scale, scale_unit);
        // The offset that keeps the middle of the grid in place under the changed step.
        const Floats offset =
            fused(hn::Sub(real_scale, step), splat(kRange.highest / 2), real_offset);
        const Floats minimum_centre = ratio(offset, offset_unit);
        for (const float minimum_step : {-0.5F, 0.5F}) {
          const Floats minimum =
              nearest_code(hn::Add(minimum_centre, splat(minimum_step)), kSixBits);
          const Floats error = batch.error(first, step, hn::Mul(minimum, offset_unit), kRange);
          const auto better = hn::Lt(error, best_error);
          best_error = hn::IfThenElse(better, error, best_error);
          best_scale = hn::IfThenElse(better, scale, best_scale);
          best_minimum = hn::IfThenElse(better, minimum, best_minimum);
        }
      }
      hn::StoreU(best_scale, kFloats, &multiples.scale[first]);
      hn::StoreU(best_minimum, kFloats, &multiples.offset[first]);
      hn::StoreU(hn::Mul(best_scale, scale_unit), kFloats, &grids.scale[first]);
      hn::StoreU(hn::Mul(best_minimum, offset_unit), kFloats, &grids.offset[first]);
    }
    return multiples;
  }

  static HWY_INLINE void pack(const float* scales, const float* minimums,
                              const uint8_t* HWY_RESTRICT codes, uint8_t* HWY_RESTRICT block) {
    for (size_t s = 0; s < 4; ++s) {
      const auto late_scale = static_cast<int>(scales[s + 4]);
      const auto late_minimum = static_cast<int>(minimums[s + 4]);
      block[4 + s] = static_cast<int>(scales[s]) | (late_scale >> 4) << 6;
      block[8 + s] = static_cast<int>(minimums[s]) | (late_minimum >> 4) << 6;
      block[12 + s] = (late_scale & 15) | (late_minimum & 15) << 4;
    }
    for (size_t pair = 0; pair < 4; ++pair) {
      for (size_t j = 0; j < 32; ++j) {
        block[kNibblesAt + 32 * pair + j] =
            (codes[64 * pair + j] & 15) | (codes[64 * pair + 32 + j] & 15) << 4;
      }
    }
    if constexpr (kBits == 5) {
      for (size_t j = 0; j < 32; ++j) {
        uint8_t bits = 0;
        for (size_t s = 0; s < 8; ++s) bits |= (codes[32 * s + j] >> 4) << s;
        block[kFifthBitsAt + j] = bits;
      }
    }
  }

  // Two blocks at a time.
  static void encode_batch(const float* weights, uint8_t* out) {
    static constexpr std::array<Batch<32>::Overhang, 6> kTrials{
        {{0, 0}, {0.4F, 0}, {0, 0.4F}, {0.3F, 0.3F}, {-0.3F, 0}, {0, -0.3F}}};
    const Batch<32> batch(weights);
    Grids grids = batch.fit_affine(kRange.highest, 0, kTrials);
    Grids units;
    for (size_t b = 0; b < 2; ++b) {
      const float* scales = &grids.scale[8 * b];
      const float* offsets = &grids.offset[8 * b];
      const uint16_t d = unit_for(*std::max_element(scales, scales + 8), 63);
      const uint16_t dmin = unit_for(*std::min_element(offsets, offsets + 8), -63);
      store(out + b * kBytes, d);
      store(out + b * kBytes + 2, dmin);
      std::fill_n(&units.scale[8 * b], 8, from_f16(d));
      std::fill_n(&units.offset[8 * b], 8, -from_f16(dmin));
    }
    const Grids multiples = choose_multiples(batch, units, grids);
    const Batch<32>::Codes codes = batch.codes(grids, kRange);
    for (size_t b = 0; b < 2; ++b) {
      pack(&multiples.scale[8 * b], &multiples.offset[8 * b], &codes[256 * b], out + b * kBytes);
    }
  }

  static HWY_INLINE void encode(std::span<const float> in, MutableBytes out) {
    for_each_batch<512, 2 * kBytes>(in, out, encode_batch);
  }
};

void from_q4_k(Bytes in, std::span<float> out) { AffineKBlock<4>::decode(in, out); }
void from_q5_k(Bytes in, std::span<float> out) { AffineKBlock<5>::decode(in, out); }
void to_q4_k(std::span<const float> in, MutableBytes out) { AffineKBlock<4>::encode(in, out); }
void to_q5_k(std::span<const float> in, MutableBytes out) { AffineKBlock<5>::encode(in, out); }

// A weight is d * scale * (code - 32), with one scale for every 16 weights.
struct Q6KBlock {
  std::array<uint8_t, 128> low_nibbles;
  std::array<uint8_t, 64> high_pairs;
  std::array<int8_t, 16> scales;
  uint16_t d;
};
static_assert(sizeof(Q6KBlock) == 210);

void from_q6_k(Bytes in, std::span<float> out) {
  for (size_t b = 0; b < out.size() / 256; ++b) {
    const auto block = load<Q6KBlock>(&in[b * sizeof(Q6KBlock)]);
    const float d = from_f16(block.d);
    for (size_t i = 0; i < 256; i += 16) {
      const float step = d * static_cast<float>(block.scales[i / 16]);
      const uint8_t* low = &block.low_nibbles[64 * (i / 128) + i % 64];
      const uint8_t* high = &block.high_pairs[32 * (i / 128) + i % 32];
      for (size_t j = 0; j < 16; j += hn::Lanes(kFloats)) {
        const Words code = hn::Or(nibbles_at(low + j, 4 * (i / 64 % 2)),
                                  hn::ShiftLeft<4>(bits_at(high + j, 2 * (i / 32 % 4), 2)));
        hn::StoreU(hn::Mul(splat(step), hn::Sub(to_floats(code), splat(32))), kFloats,
                   &out[b * 256 + i + j]);
      }
    }
  }
}

void encode_q6_k_block(const float* weights, uint8_t* out) {
  static constexpr CodeRange kRange{-32, 31};
  static constexpr std::array kShifts{0.0F, 0.45F, 0.9F, 1.35F, 1.8F, 2.3F, 2.9F, -0.4F};
  const Batch<16> batch(weights);
  Grids grids{.scale = batch.fit_symmetric(kRange, kShifts)};
  float largest = 0;
  for (const float scale : grids.scale) {
    if (std::abs(scale) > std::abs(largest)) largest = scale;
  }
  Q6KBlock block{.d = unit_for(largest, -128)};
  const Floats unit = splat(from_f16(block.d));

  PerSubBlock multiples;
  for (size_t first = 0; first < kBatchSubBlocks; first += hn::Lanes(kFloats)) {
    const Floats centre = ratio(lanes_at(grids.scale, first), unit);
    Floats best_error = splat(std::numeric_limits<float>::infinity());
    Floats best = splat(0);
    for (const float step : {0.0F, -1.0F, 1.0F}) {
      const Floats multiple = nearest_code(hn::Add(centre, splat(step)), {-128, 127});
      const Floats error = batch.error(first, hn::Mul(multiple, unit), splat(0), kRange);
      best = hn::IfThenElse(hn::Lt(error, best_error), multiple, best);
      best_error = hn::Min(error, best_error);
    }
    hn::StoreU(best, kFloats, &multiples[first]);
    hn::StoreU(hn::Mul(best, unit), kFloats, &grids.scale[first]);
  }

  const Batch<16>::Codes codes = batch.codes(grids, kRange);
  for (size_t s = 0; s < 16; ++s) block.scales[s] = static_cast<int8_t>(multiples[s]);
  for (size_t half = 0; half < 2; ++half) {
    const uint8_t* from = &codes[128 * half];
    for (size_t j = 0; j < 64; ++j) {
      block.low_nibbles[64 * half + j] = (from[j] & 15) | (from[64 + j] & 15) << 4;
    }
    for (size_t j = 0; j < 32; ++j) {
      block.high_pairs[32 * half + j] = (from[j] >> 4) | (from[32 + j] >> 4) << 2 |
                                        (from[64 + j] >> 4) << 4 | (from[96 + j] >> 4) << 6;
    }
  }
  store(out, block);
}

void to_q6_k(std::span<const float> in, MutableBytes out) {
  for_each_batch<256, sizeof(Q6KBlock)>(in, out, encode_q6_k_block);
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(q4_k)
KCONV_DISPATCH_CODEC(q5_k)
KCONV_DISPATCH_CODEC(q6_k)
}  // namespace kconv
#endif
