// The values of four- and eight-bit floats, a code in each lane. Included once per target.
#if defined(KCONV_NARROW_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_NARROW_FLOATS_INL_H
#undef KCONV_NARROW_FLOATS_INL_H
#else
#define KCONV_NARROW_FLOATS_INL_H
#endif

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

inline constexpr std::array<float, 16> kE2M1Values{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                   -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

HWY_INLINE Floats e2m1_values(Words code) {
  if constexpr (kLanes == kE2M1Values.size()) {
    return look_up<kLanes>(kE2M1Values, code);
  } else {
    // Placed at the top of an F32's mantissa, codes 1 to 7 count 0.75, 1, 1.5, 2, 3, 4, 6 from the
    // exponent of one half. Only code 1 needs mending, and code 0.
    const Words magnitude = code & splat_word(7);
    const Words half = splat_word(0x3F000000);
    Words bits =
        hn::IfThenElse(magnitude == splat_word(1), half, hn::ShiftLeft<22>(magnitude) + half);
    bits = hn::IfThenZeroElse(magnitude == splat_word(0), bits);
    return hn::BitCast(kFloats, bits | hn::ShiftLeft<28>(code ^ magnitude));
  }
}

// Subnormal codes count in steps of 2^-9, and the largest magnitude is NaN.
HWY_INLINE Floats e4m3_values(Words code) {
  const Words magnitude = code & splat_word(127);
  const Floats count = to_floats(magnitude);
  Floats value = hn::BitCast(kFloats, hn::ShiftLeft<20>(magnitude) + splat_word((127 - 7) << 23));
  value = choose(count < splat(8), count * splat(0x1p-9F), value);
  value = choose(count == splat(127), splat(NAN), value);
  return value | hn::BitCast(kFloats, hn::ShiftLeft<24>(code ^ magnitude));
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
