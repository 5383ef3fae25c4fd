#include "quant/table_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/table_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/two_level_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

struct TableLevels {
  static constexpr bool kHasOffset = false;
  static constexpr float kMiddle = 0;
  static constexpr std::array<float, 16> kValues{-127, -104, -83, -65, -49, -35, -22, -10,
                                                 1,    13,   25,  38,  53,  69,  89,  113};
  // Between each value and the next.
  static constexpr std::array<float, 16> kBorders = [] {
    std::array<float, 16> borders{};
    for (size_t i = 0; i < 15; ++i) borders[i] = (kValues[i] + kValues[i + 1]) / 2;
    return borders;
  }();

  // The cubic comes within half a step of each value's code, so only one border is left to check.
  static HWY_INLINE Words code(Floats position) {
    const Floats x = clamp(position, -116, 100);
    const Floats guess = fused(fused(fused(splat(-1.04e-6F), x, splat(2.0e-5F)), x, splat(0.0790F)),
                               x, splat(7.90F));
    const Words below = to_words(guess);
    return choose(position > look_up<16>(kBorders, below), below + splat_word(1), below);
  }
  static HWY_INLINE Floats nearest(Floats weight, Floats inverse) {
    return look_up<16>(kValues, code(weight * inverse));
  }
};

constexpr std::array<float, 9> kTableStarts{-127, 119, -109, -139, 110, -88, -121, 92, 134};

// Both types keep 32 weights in 16 bytes, where byte j holds weights j and j + 16.
HWY_INLINE void decode_table_run(const uint8_t* nibbles, float scale, float* out) {
  for (size_t i = 0; i < 32; i += kLanes) {
    const Words code = nibbles_at(&nibbles[i % 16], 4 * (i / 16));
    hn::StoreU(splat(scale) * look_up<16>(TableLevels::kValues, code), kFloats, &out[i]);
  }
}

template <size_t kBytes>
HWY_INLINE void put_table_run(const Floats* levels, size_t first_byte, BlockBits<kBytes>& bits) {
  for (size_t i = 0; i < 32; ++i) {
    bits.put(first_byte + i % 16, 4 * (i / 16), 4, TableLevels::code(levels[i]));
  }
}

// f16 d; one run.
struct Iq4NlBlock {
  static constexpr size_t kWeights = 32;
  static constexpr size_t kBytes = 18;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    decode_table_run(&block[2], f16_at(block), out);
  }

  static HWY_INLINE void encode(const Block<32>& block, BlockBits<kBytes>& bits) {
    const Floats d =
        nearest_f16(fit_symmetric<TableLevels>(block.run(), {kTableStarts}).grid.scale);
    std::array<Floats, 32> levels;
    if (block.is_carried()) {
      bits.put_f16(
          0, round_carried<TableLevels>(block.carry_to_run(), Grid::of(d), levels.data()).scale);
    } else {
      const Sums sums = round_run<TableLevels>(block.run(), Grid::of(d), levels.data());
      bits.put_f16(0, nearest_f16(d + ratio(sums.rq, sums.qq)));
    }
    put_table_run(levels.data(), 2, bits);
  }
};

// f16 d; the high pairs of eight 6-bit scales in 2 bytes, and their low nibbles in 4; eight runs.
struct Iq4XsBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 136;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const float d = f16_at(block);
    for (size_t s = 0; s < 8; ++s) {
      const int high = block[2 + s / 4] >> (2 * (s % 4)) & 3;
      const int low = block[4 + s / 2] >> (4 * (s % 2)) & 15;
      decode_table_run(&block[8 + 16 * s], d * static_cast<float>(low + 16 * high - 32),
                       &out[32 * s]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const SymmetricRuns<TableLevels, 32, 32> runs(block, {{kTableStarts}, {6, 0.4F}, 2});
    bits.put_f16(0, runs.d);
    for (size_t s = 0; s < 8; ++s) {
      const Words scale = to_words(runs.scales[s] + splat(32));
      bits.put(2, 2 * s, 2, hn::ShiftRight<4>(scale));
      bits.put(4, 4 * s, 4, scale);
      put_table_run(&runs.levels[32 * s], 8 + 16 * s, bits);
    }
  }
};

void from_iq4_nl(Bytes in, std::span<float> out) { decode_blocks<Iq4NlBlock>(in, out); }
void to_iq4_nl(const Rows& rows, MutableBytes out) { encode_compensating<Iq4NlBlock>(rows, out); }
void from_iq4_xs(Bytes in, std::span<float> out) { decode_blocks<Iq4XsBlock>(in, out); }
void to_iq4_xs(const Rows& rows, MutableBytes out) { encode_compensating<Iq4XsBlock>(rows, out); }

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(iq4_nl)
KCONV_DISPATCH_CODEC(iq4_xs)
}  // namespace kconv
#endif
