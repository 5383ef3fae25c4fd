#include "quant/fp4_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/fp4_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Twice the E2M1 values. GGUF readers give +0 for code 8, where checkpoints mean -0.
constexpr std::array<float, 16> kDoubledFp4{0, 1,  2,  3,  4,  6,  8,  12,
                                            0, -1, -2, -3, -4, -6, -8, -12};

struct Fp4Levels {
  static constexpr bool kHasOffset = false;

  static HWY_INLINE Floats nearest(Floats weight, Floats inverse) {
    const Floats held = clamp(weight * inverse, -6, 6);
    // Beside this, one bit of mantissa is left.
    const Floats coarse = hn::Max(binade(held), splat(1)) * splat(0x1.8p22F);
    return (held + coarse) - coarse;
  }
  static HWY_INLINE Words code(Floats level) {
    const Floats size = hn::Abs(level);
    const Words normal = hn::ShiftRight<22>(hn::BitCast(kWords, size)) - splat_word(252);
    return choose(size < splat(1), to_words(size + size), normal) |
           choose(level < splat(0), splat_word(8), splat_word(0));
  }
};

// An E8M0 scale, then 16 bytes where byte j holds weights j and j + 16.
struct Mxfp4Block {
  static constexpr size_t kWeights = 32;
  static constexpr size_t kBytes = 17;

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const Floats half_scale = splat(from_e8m0(block[0]) / 2);
    for (size_t i = 0; i < 32; i += kLanes) {
      const Words code = nibbles_at(&block[1 + i % 16], 4 * (i / 16));
      hn::StoreU(half_scale * look_up<16>(kDoubledFp4, code), kFloats, &out[i]);
    }
  }

  static HWY_INLINE void encode(const Block<32>& block, BlockBits<kBytes>& bits) {
    // The scale spans all of F32, so the search works in units that put the peak in [4, 8).
    const Run run = block.run();
    const Floats unit = hn::Max(binade(Extremes::of(run).peak()), splat(0x1p-124F)) * splat(0.25F);
    const Floats inverse = splat(1) / unit;
    std::array<Floats, 32> values;
    for (size_t i = 0; i < 32; ++i) values[i] = run.weights[i] * inverse;
    const Run<32> scaled{values.data(), run.costs};

    // Beyond 2^125 the largest level would not be finite.
    const Floats coarser = choose(unit < splat(0x1p125F), splat(2), splat(1));
    Fit fit = Fit::none();
    for (const Floats scale : {splat(1), coarser, splat(0.5F)}) {
      fit.consider(Grid::of(scale), round_run<Fp4Levels>(scaled, Grid::of(scale)).rr, Sums::zero());
    }
    round_run<Fp4Levels>(scaled, fit.grid, values.data());
    bits.put(0, 0, 8, hn::ShiftRight<23>(hn::BitCast(kWords, unit * fit.grid.scale)));
    for (size_t i = 0; i < 32; ++i) {
      bits.put(1 + i % 16, 4 * (i / 16), 4, Fp4Levels::code(values[i]));
    }
  }
};

// Four E4M3 scales without a sign, then 8 bytes for each, where byte j holds weights j and j + 8.
struct Nvfp4Block {
  static constexpr size_t kWeights = 64;
  static constexpr size_t kBytes = 36;

  // GGUF readers give 0 for the byte that means NaN.
  static float half_scale_of(uint8_t byte) {
    const int exponent = byte >> 3 & 15;
    const int mantissa = (byte & 7) + (exponent == 0 ? 0 : 8);
    return byte == 127 ? 0 : static_cast<float>(mantissa << std::max(exponent, 1)) * 0x1p-11F;
  }

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    for (size_t s = 0; s < 4; ++s) {
      const float half_scale = half_scale_of(block[s]);
      for (size_t j = 0; j < 16; ++j) {
        out[16 * s + j] = half_scale * kDoubledFp4[block[4 + 8 * s + j % 8] >> (4 * (j / 8)) & 15];
      }
    }
  }
};

void from_mxfp4(Bytes in, std::span<float> out) { decode_blocks<Mxfp4Block>(in, out); }
void to_mxfp4(const Rows& rows, MutableBytes out) { encode_blocks<Mxfp4Block>(rows, out); }
void from_nvfp4(Bytes in, std::span<float> out) { decode_blocks<Nvfp4Block>(in, out); }

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(mxfp4)
KCONV_DISPATCH_DECODER(nvfp4)
}  // namespace kconv
#endif
