#include "quant/k_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/k_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/two_level_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Where two bits of weight i are, in a field of 64 bytes.
constexpr size_t pair_byte(size_t i) { return 32 * (i / 128) + i % 32; }
constexpr size_t pair_bit(size_t i) { return 2 * (i / 32 % 4); }

// 16 bytes of 4-bit scales and minimums; 64 bytes of codes; f16 d; f16 dmin.
struct Q2KBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 84;
  using Levels = IntegerLevels<0, 3>;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(&block[80]);
    const float dmin = f16_at(&block[82]);
    for (size_t i = 0; i < 256; i += kLanes) {
      const Floats step = splat(d * static_cast<float>(block[i / 16] & 15));
      const Floats base = splat(dmin * static_cast<float>(block[i / 16] >> 4));
      hn::StoreU(step * to_floats(bits_at(&block[16 + pair_byte(i)], pair_bit(i), 2)) - base,
                 kFloats, &out[i]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    using Runs = AffineRuns<Levels, 16, 15>;
    // The last finds the grid of ternary weights.
    static constexpr std::array<Overhang, 8> kStarts{
        {{0, 0}, {0.5F, 0.25F}, {0, 0.5F}, {1, 0}, {-0.25F, 1}, {0.25F, 0.5F}, {0.5F, 0}, {0, -1}}};
    static constexpr std::array<Runs::Step, 4> kSteps{
        {{-0.5F, -0.5F}, {-0.5F, 0.5F}, {0.5F, -0.5F}, {0.5F, 0.5F}}};
    const Runs runs(block, {{kStarts}, {7, 0.2F}, kSteps, 0.06F});
    for (size_t s = 0; s < 16; ++s) {
      bits.put(s, 0, 4, to_words(runs.scales[s]));
      bits.put(s, 4, 4, to_words(runs.minimums[s]));
    }
    for (size_t i = 0; i < 256; ++i) {
      bits.put(16 + pair_byte(i), pair_bit(i), 2, Levels::code(runs.levels[i]));
    }
    bits.put_f16(80, runs.d);
    bits.put_f16(82, runs.dmin);
  }
};

// 32 bytes of third bits; 64 bytes of low pairs; sixteen 6-bit scales in 12 bytes; f16 d.
struct Q3KBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 110;
  using Levels = IntegerLevels<-4, 3>;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(&block[108]);
    for (size_t s = 0; s < 16; ++s) {
      const int low = block[96 + s % 8] >> (4 * (s / 8)) & 15;
      const int high = block[104 + s % 4] >> (2 * (s / 4)) & 3;
      const Floats step = splat(d * static_cast<float>(low + 16 * high - 32));
      for (size_t i = 16 * s; i < 16 * s + 16; i += kLanes) {
        const Words code = bits_at(&block[32 + pair_byte(i)], pair_bit(i), 2) |
                           hn::ShiftLeft<2>(bits_at(&block[i % 32], i / 32, 1));
        hn::StoreU(step * (to_floats(code) - splat(4)), kFloats, &out[i]);
      }
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    static constexpr std::array<float, 7> kStarts{-4, -5.2F, -3.2F, -4.4F, 4.2F, -3.7F, -2.5F};
    const SymmetricRuns<Levels, 16, 32> runs(block, {{kStarts}, {6, 0.4F}, 2});
    for (size_t i = 0; i < 256; ++i) {
      const Words code = Levels::code(runs.levels[i]);
      bits.put(i % 32, i / 32, 1, hn::ShiftRight<2>(code));
      bits.put(32 + pair_byte(i), pair_bit(i), 2, code);
    }
    for (size_t s = 0; s < 16; ++s) {
      const Words scale = to_words(runs.scales[s] + splat(32));
      bits.put(96 + s % 8, 4 * (s / 8), 4, scale);
      bits.put(104 + s % 4, 2 * (s / 4), 2, hn::ShiftRight<4>(scale));
    }
    bits.put_f16(108, runs.d);
  }
};

// Q4_K and Q5_K: f16 d; f16 dmin; eight 6-bit scales and minimums in 12 bytes; 32 bytes of fifth
// bits if five bits; 128 bytes of nibbles.
template <int kBits>
struct AffineKBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kFifthBitsAt = 16;
  static constexpr size_t kNibblesAt = kBits == 5 ? 48 : 16;
  static constexpr size_t kBytes = kNibblesAt + 128;
  using Levels = IntegerLevels<0, (1 << kBits) - 1>;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(block);
    const float dmin = f16_at(&block[2]);
    const uint8_t* six = &block[4];
    for (size_t s = 0; s < 8; ++s) {
      const int scale = s < 4 ? six[s] & 63 : (six[s + 4] & 15) + 16 * (six[s - 4] >> 6);
      const int minimum = s < 4 ? six[s + 4] & 63 : (six[s + 4] >> 4) + 16 * (six[s] >> 6);
      const Floats step = splat(d * static_cast<float>(scale));
      const Floats base = splat(dmin * static_cast<float>(minimum));
      for (size_t j = 0; j < 32; j += kLanes) {
        Words code = nibbles_at(&block[kNibblesAt + 32 * (s / 2) + j], 4 * (s % 2));
        if constexpr (kBits == 5) {
          code = code | hn::ShiftLeft<4>(bits_at(&block[kFifthBitsAt + j], s, 1));
        }
        hn::StoreU(step * to_floats(code) - base, kFloats, &out[32 * s + j]);
      }
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    using Runs = AffineRuns<Levels, 32, 63>;
    static constexpr auto kStarts = with_int4_grids<kBits, 8>({{{0, 0},
                                                                {0.35F, -0.35F},
                                                                {-0.35F, 0.35F},
                                                                {0, -0.7F},
                                                                {-0.7F, -0.7F},
                                                                {0.7F, 0.35F},
                                                                {0.35F, 0.7F},
                                                                {-0.7F, 0}}});
    static constexpr std::array<typename Runs::Step, 6> kSteps{
        {{0, 0}, {0, -1}, {-1, 0.5F}, {-1, -0.5F}, {1, 0.5F}, {1, -0.5F}}};
    const Runs runs(block, {{kStarts, 1}, {5, 0.9F}, kSteps});
    bits.put_f16(0, runs.d);
    bits.put_f16(2, runs.dmin);
    for (size_t s = 0; s < 4; ++s) {
      const Words late_scale = to_words(runs.scales[s + 4]);
      const Words late_minimum = to_words(runs.minimums[s + 4]);
      bits.put(4 + s, 0, 6, to_words(runs.scales[s]));
      bits.put(4 + s, 6, 2, hn::ShiftRight<4>(late_scale));
      bits.put(8 + s, 0, 6, to_words(runs.minimums[s]));
      bits.put(8 + s, 6, 2, hn::ShiftRight<4>(late_minimum));
      bits.put(12 + s, 0, 4, late_scale);
      bits.put(12 + s, 4, 4, late_minimum);
    }
    for (size_t i = 0; i < 256; ++i) {
      const Words code = Levels::code(runs.levels[i]);
      bits.put(kNibblesAt + 32 * (i / 64) + i % 32, 4 * (i / 32 % 2), 4, code);
      if constexpr (kBits == 5) bits.put(kFifthBitsAt + i % 32, i / 32, 1, hn::ShiftRight<4>(code));
    }
  }
};

// 128 bytes of low nibbles; 64 bytes of high pairs; 16 signed bytes of scales; f16 d.
struct Q6KBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 210;
  using Levels = IntegerLevels<-32, 31>;

  static constexpr size_t nibble_byte(size_t i) { return 64 * (i / 128) + i % 64; }
  static constexpr size_t nibble_bit(size_t i) { return 4 * (i / 64 % 2); }

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(&block[208]);
    for (size_t i = 0; i < 256; i += kLanes) {
      const Floats step = splat(d * static_cast<float>(static_cast<int8_t>(block[192 + i / 16])));
      const Words code = nibbles_at(&block[nibble_byte(i)], nibble_bit(i)) |
                         hn::ShiftLeft<4>(bits_at(&block[128 + pair_byte(i)], pair_bit(i), 2));
      hn::StoreU(step * (to_floats(code) - splat(32)), kFloats, &out[i]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    static constexpr std::array<float, 7> kStarts{-32, -29.9F, -31.1F, 28.1F, 29, -25.1F, -26.9F};
    const SymmetricRuns<Levels, 16, 128> runs(block, {{kStarts}, {4, 3}, 2});
    for (size_t i = 0; i < 256; ++i) {
      const Words code = Levels::code(runs.levels[i]);
      bits.put(nibble_byte(i), nibble_bit(i), 4, code);
      bits.put(128 + pair_byte(i), pair_bit(i), 2, hn::ShiftRight<4>(code));
    }
    for (size_t s = 0; s < 16; ++s) bits.put(192 + s, 0, 8, to_words(runs.scales[s]));
    bits.put_f16(208, runs.d);
  }
};

void from_q2_k(Bytes in, std::span<float> out) { decode_blocks<Q2KBlock>(in, out); }
void to_q2_k(const Rows& rows, MutableBytes out) { encode_compensating<Q2KBlock>(rows, out); }
void from_q3_k(Bytes in, std::span<float> out) { decode_blocks<Q3KBlock>(in, out); }
void to_q3_k(const Rows& rows, MutableBytes out) { encode_compensating<Q3KBlock>(rows, out); }
void from_q4_k(Bytes in, std::span<float> out) { decode_blocks<AffineKBlock<4>>(in, out); }
void to_q4_k(const Rows& rows, MutableBytes out) {
  encode_compensating<AffineKBlock<4>>(rows, out);
}
void from_q5_k(Bytes in, std::span<float> out) { decode_blocks<AffineKBlock<5>>(in, out); }
void to_q5_k(const Rows& rows, MutableBytes out) {
  encode_compensating<AffineKBlock<5>>(rows, out);
}
void from_q6_k(Bytes in, std::span<float> out) { decode_blocks<Q6KBlock>(in, out); }
void to_q6_k(const Rows& rows, MutableBytes out) { encode_compensating<Q6KBlock>(rows, out); }

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(q2_k)
KCONV_DISPATCH_CODEC(q3_k)
KCONV_DISPATCH_CODEC(q4_k)
KCONV_DISPATCH_CODEC(q5_k)
KCONV_DISPATCH_CODEC(q6_k)
}  // namespace kconv
#endif
