#include "quant/ternary_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/ternary_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

using Trits = IntegerLevels<-1, 1>;

// Gives d, and each weight's level. The first guess is exact for weights that are ternary already,
// and near the best for Gaussian ones.
HWY_INLINE Floats fit_trits(const Block<256>& block, std::array<Floats, 256>& levels) {
  const Run run = block.run();
  Sums moments = Sums::zero();
  for (size_t i = 0; i < 256; ++i) moments.add(run.costs[i], hn::Abs(run.weights[i]), splat(0));
  Fit fit = Fit::none();
  try_scale<Trits>(run, ratio(moments.qq, moments.q), fit);
  const Floats d = nearest_f16(fit.grid.scale);
  const Sums sums = round_run<Trits>(run, Grid::of(d), levels.data());
  return nearest_f16(d + ratio(sums.rq, sums.qq));
}

// 52 bytes, each a fraction of 256 whose base-3 digits are weights; f16 d.
struct Tq1Block {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 54;

  // Digit n of a stretch's byte j is its weight n * bytes + j.
  struct Stretch {
    size_t first_byte, bytes, digits;
  };
  static constexpr std::array<Stretch, 3> kStretches{{{0, 32, 5}, {32, 16, 5}, {48, 4, 4}}};
  static constexpr std::array<uint8_t, 5> kPowers{1, 3, 9, 27, 81};

  static HWY_INLINE void decode(const uint8_t* HWY_RESTRICT block, float* HWY_RESTRICT out) {
    const float d = f16_at(&block[52]);
    for (const auto [first_byte, bytes, digits] : kStretches) {
      for (size_t n = 0; n < digits; ++n) {
        for (size_t j = 0; j < bytes; ++j) {
          const auto fraction = static_cast<uint8_t>(block[first_byte + j] * kPowers[n]);
          out[5 * first_byte + n * bytes + j] = d * static_cast<float>((fraction * 3 >> 8) - 1);
        }
      }
    }
  }

  static HWY_INLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    std::array<Floats, 256> levels;
    bits.put_f16(52, fit_trits(block, levels));
    for (const auto [first_byte, bytes, digits] : kStretches) {
      for (size_t j = 0; j < bytes; ++j) {
        Floats number = splat(0);
        for (size_t n = 0; n < digits; ++n) {
          number = fused(levels[5 * first_byte + n * bytes + j] + splat(1), splat(kPowers[4 - n]),
                         number);
        }
        // Rounds 256 * number / 243 up.
        bits.put(first_byte + j, 0, 8,
                 to_words(fused(number, splat(256.0F / 243), splat(242.5F / 243))));
      }
    }
  }
};

// 64 bytes of bit pairs; f16 d.
struct Tq2Block {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 66;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const Floats d = splat(f16_at(&block[64]));
    for (size_t i = 0; i < 256; i += kLanes) {
      const Words code = bits_at(&block[32 * (i / 128) + i % 32], 2 * (i / 32 % 4), 2);
      hn::StoreU(d * (to_floats(code) - splat(1)), kFloats, &out[i]);
    }
  }

  static HWY_INLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    std::array<Floats, 256> levels;
    bits.put_f16(64, fit_trits(block, levels));
    for (size_t i = 0; i < 256; ++i) {
      bits.put(32 * (i / 128) + i % 32, 2 * (i / 32 % 4), 2, Trits::code(levels[i]));
    }
  }
};

// f16 d; a bit for each weight, set if it is d and not -d.
struct Q1Block {
  static constexpr size_t kWeights = 128;
  static constexpr size_t kBytes = 18;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(block);
    for (size_t i = 0; i < kWeights; ++i) out[i] = (block[2 + i / 8] >> (i % 8) & 1) != 0 ? d : -d;
  }
};

// f16 d; two bits for each weight, in order.
struct Q2Block {
  static constexpr size_t kWeights = 64;
  static constexpr size_t kBytes = 18;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(block);
    for (size_t i = 0; i < kWeights; ++i) {
      out[i] = d * static_cast<float>((block[2 + i / 4] >> (2 * (i % 4)) & 3) - 1);
    }
  }
};

void from_tq1_0(Bytes in, std::span<float> out) { decode_blocks<Tq1Block>(in, out); }
void to_tq1_0(const Rows& rows, MutableBytes out) { encode_blocks<Tq1Block>(rows, out); }
void from_tq2_0(Bytes in, std::span<float> out) { decode_blocks<Tq2Block>(in, out); }
void to_tq2_0(const Rows& rows, MutableBytes out) { encode_blocks<Tq2Block>(rows, out); }
void from_q1_0(Bytes in, std::span<float> out) { decode_blocks<Q1Block>(in, out); }
void from_q2_0(Bytes in, std::span<float> out) { decode_blocks<Q2Block>(in, out); }

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(tq1_0)
KCONV_DISPATCH_CODEC(tq2_0)
KCONV_DISPATCH_DECODER(q1_0)
KCONV_DISPATCH_DECODER(q2_0)
}  // namespace kconv
#endif
