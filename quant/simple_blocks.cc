#include "quant/simple_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/simple_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// f16 d; f16 m if affine; u32 of fifth bits if five bits; then 16 bytes, where byte j holds the low
// four bits of weights j and j + 16.
template <int kBits, bool kAffine>
struct NibbleBlock {
  static constexpr size_t kWeights = 32;
  static constexpr size_t kFifthBitsAt = kAffine ? 4 : 2;
  static constexpr size_t kNibblesAt = kFifthBitsAt + (kBits == 5 ? 4 : 0);
  static constexpr size_t kBytes = kNibblesAt + 16;
  static constexpr int kLowest = kAffine ? 0 : -(1 << (kBits - 1));
  using Levels = IntegerLevels<kLowest, kLowest + (1 << kBits) - 1>;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const Floats d = splat(f16_at(block));
    const Floats m = splat(kAffine ? f16_at(&block[2]) : 0);
    const uint32_t fifth_bits = kBits == 5 ? load<uint32_t>(&block[kFifthBitsAt]) : 0;
    for (uint32_t i = 0; i < 32; i += kLanes) {
      Words code = nibbles_at(&block[kNibblesAt + i % 16], size_t{4} * (i / 16));
      if constexpr (kBits == 5) {
        code = code |
               hn::ShiftLeft<4>((splat_word(fifth_bits) >> hn::Iota(kWords, i)) & splat_word(1));
      }
      const Floats scaled = d * (to_floats(code) + splat(kLowest));
      hn::StoreU(kAffine ? scaled + m : scaled, kFloats, &out[i]);
    }
  }

  // Without importance ggml does not search these types, so then only the first few starts are
  // tried, to stay as fast.
  template <bool kIsFlat>
  static HWY_INLINE Grid search(Run<32, kIsFlat> run) {
    if constexpr (kAffine) {
      static constexpr auto kStarts = with_int4_grids<kBits, 10>({{{0, 0},
                                                                   {0, 0.35F},
                                                                   {0.35F, 0},
                                                                   {0.35F, -0.7F},
                                                                   {-0.7F, 0.35F},
                                                                   {-0.7F, -0.7F},
                                                                   {0.7F, 0},
                                                                   {0, 0.7F},
                                                                   {-0.7F, 0},
                                                                   {0, -0.7F}}});
      const AffineTrials trials = kIsFlat
                                      ? AffineTrials{std::span(kStarts).first(kBits == 4 ? 1 : 3)}
                                      : AffineTrials{kStarts, 1};
      return fit_affine<Levels>(run, Extremes::of(run), kLargestF16, trials).grid;
    } else {
      // The second finds the grid of weights that were once rounded to symmetric integers.
      static constexpr std::array<float, 6> kFourBitStarts{-8, -7, -8.6F, -7.6F, -9.4F, -6};
      static constexpr std::array<float, 6> kFiveBitStarts{-16, -15, -16.75F, -14, -12.5F, -17.5F};
      const std::span<const float> starts = kBits == 4 ? kFourBitStarts : kFiveBitStarts;
      const SymmetricTrials trials =
          kIsFlat ? SymmetricTrials{starts.first(4)} : SymmetricTrials{starts, 1};
      return fit_symmetric<Levels>(run, trials).grid;
    }
  }

  static HWY_INLINE void encode(const Block<32>& block, BlockBits<kBytes>& bits) {
    const Run run = block.run();
    const Grid real =
        block.is_weighted() ? search(run) : search(Run<32, true>{run.weights, run.costs});
    Grid grid{nearest_f16(real.scale), nearest_f16(real.offset)};
    std::array<Floats, 32> levels;
    if (block.is_carried()) {
      grid = round_carried<Levels>(block.carry_to_run(), grid, levels.data());
    } else {
      round_run<Levels>(run, grid, levels.data());
    }
    bits.put_f16(0, grid.scale);
    if constexpr (kAffine) bits.put_f16(2, grid.offset);
#pragma GCC unroll 32
    for (size_t i = 0; i < 32; ++i) {
      const Words code = Levels::code(levels[i]);
      bits.put(kNibblesAt + i % 16, 4 * (i / 16), 4, code);
      if constexpr (kBits == 5) bits.put(kFifthBitsAt, i, 1, hn::ShiftRight<4>(code));
    }
  }
};

void from_q4_0(Bytes in, std::span<float> out) { decode_blocks<NibbleBlock<4, false>>(in, out); }
void to_q4_0(const Rows& rows, MutableBytes out) {
  encode_compensating<NibbleBlock<4, false>>(rows, out);
}
void from_q4_1(Bytes in, std::span<float> out) { decode_blocks<NibbleBlock<4, true>>(in, out); }
void to_q4_1(const Rows& rows, MutableBytes out) {
  encode_compensating<NibbleBlock<4, true>>(rows, out);
}
void from_q5_0(Bytes in, std::span<float> out) { decode_blocks<NibbleBlock<5, false>>(in, out); }
void to_q5_0(const Rows& rows, MutableBytes out) {
  encode_compensating<NibbleBlock<5, false>>(rows, out);
}
void from_q5_1(Bytes in, std::span<float> out) { decode_blocks<NibbleBlock<5, true>>(in, out); }
void to_q5_1(const Rows& rows, MutableBytes out) {
  encode_compensating<NibbleBlock<5, true>>(rows, out);
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(q4_0)
KCONV_DISPATCH_CODEC(q4_1)
KCONV_DISPATCH_CODEC(q5_0)
KCONV_DISPATCH_CODEC(q5_1)
}  // namespace kconv
#endif
