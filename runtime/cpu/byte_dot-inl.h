// The integer instructions that Highway lacks. Included once per target.
#if defined(KCONV_BYTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_BYTE_DOT_INL_H
#undef KCONV_BYTE_DOT_INL_H
#else
#define KCONV_BYTE_DOT_INL_H
#endif

#include <algorithm>
#include <bit>

#include "quant/vector_ops-inl.h"

#undef KCONV_HAS_BYTE_DOT
#define KCONV_HAS_BYTE_DOT (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2)

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

#if KCONV_HAS_BYTE_DOT

inline constexpr hn::Repartition<uint8_t, FloatTag> kBytes;
inline constexpr hn::Repartition<int8_t, FloatTag> kSignedBytes;
inline constexpr hn::Repartition<int16_t, FloatTag> kShorts;
using ByteLanes = hn::Vec<decltype(kBytes)>;

// Later targets have lower numbers.
#if HWY_TARGET <= HWY_AVX3_DL

// Bits `bit` to `bit + 31` of the pair.
HWY_INLINE Words join_words(Words low, Words high, size_t bit) {
  return Words{_mm512_shrdv_epi32(low.raw, high.raw, splat_word(bit).raw)};
}

// Codes that are summed alike share their kernels.
constexpr uint32_t code_class(uint32_t /*largest_code*/) { return 255; }

// In each lane, the sum of products of four unsigned codes with four signed inputs, over up to
// eight steps. kCodeBias is taken from each code first.
template <uint32_t kLargestCode>
struct ByteDot {
  static constexpr float kCodeBias = 0;

  static HWY_INLINE ByteDot zero() { return {splat_word(0)}; }
  HWY_INLINE void add(size_t /*step*/, Words codes, Words inputs) {
    // Highway 1.0.3 checks the CPU for this instruction, but does not enable its intrinsic.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(inputs.raw));
  }
  HWY_INLINE Floats total() const { return to_floats(sums); }

  Words sums;
};

#else

#if HWY_TARGET == HWY_AVX2
#define KCONV_X86(name) _mm256_##name
#else
#define KCONV_X86(name) _mm512_##name
#endif

// A shift by 32 gives 0 on x86.
HWY_INLINE Words join_words(Words low, Words high, size_t bit) {
  return (low >> splat_word(bit)) | (high << splat_word(32 - bit));
}

constexpr uint32_t code_class(uint32_t largest_code) {
  return std::max(std::bit_ceil(largest_code), 16U);
}

// Pairs of products are added in 16 bits, for as many steps as cannot overflow. Codes above 128
// would overflow at once, so they are centred, and give their signs to the inputs.
template <uint32_t kLargestCode>
struct ByteDot {
  static constexpr float kCodeBias = kLargestCode > 128 ? 128 : 0;
  static constexpr size_t kShortSteps = std::clamp(128 / kLargestCode, 1U, 4U);

  static HWY_INLINE ByteDot zero() { return {splat_word(0), hn::Zero(kShorts)}; }
  HWY_INLINE void add(size_t step, Words codes, Words inputs) {
    if constexpr (kCodeBias != 0) {
      const auto centred = hn::BitCast(kSignedBytes, codes ^ splat_word(0x80808080));
      codes = hn::BitCast(kWords, hn::Abs(centred));
#if HWY_TARGET == HWY_AVX2
      inputs.raw = _mm256_sign_epi8(inputs.raw, centred.raw);
#else
      inputs.raw = _mm512_mask_sub_epi8(inputs.raw, _mm512_movepi8_mask(centred.raw),
                                        splat_word(0).raw, inputs.raw);
#endif
    }
    const hn::Vec<decltype(kShorts)> pairs{KCONV_X86(maddubs_epi16)(codes.raw, inputs.raw)};
    partial = step % kShortSteps == 0 ? pairs : partial + pairs;
    if ((step + 1) % kShortSteps != 0) return;
    sums = sums + Words{KCONV_X86(madd_epi16)(partial.raw, hn::Set(kShorts, 1).raw)};
  }
  HWY_INLINE Floats total() const { return to_floats(sums); }

  Words sums;
  hn::Vec<decltype(kShorts)> partial;
};

#undef KCONV_X86
#endif
#endif

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
