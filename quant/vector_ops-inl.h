// Highway operations that give the same bits on every target. Included once per target.
#if defined(KCONV_VECTOR_OPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_VECTOR_OPS_INL_H
#undef KCONV_VECTOR_OPS_INL_H
#else
#define KCONV_VECTOR_OPS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cmath>
#include <cstdint>

#include "quant/small_floats.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Every target's lane count divides this.
inline constexpr size_t kMaxLanes = 16;

using FloatTag = hn::CappedTag<float, kMaxLanes>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<hn::Rebind<uint32_t, FloatTag>>;
using Mask = hn::Mask<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr hn::Rebind<uint32_t, FloatTag> kWords;
inline constexpr hn::Rebind<int32_t, FloatTag> kInts;
inline constexpr hn::Rebind<uint16_t, FloatTag> kHalves;
inline constexpr hn::Rebind<uint8_t, FloatTag> kOctets;
inline constexpr size_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats infinite() { return splat(INFINITY); }
HWY_INLINE Words splat_word(uint32_t value) { return hn::Set(kWords, value); }

// a * b + c with one rounding, also where the target has no such instruction.
HWY_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, c);
#else
  std::array<std::array<float, kMaxLanes>, 3> lanes{};
  hn::StoreU(a, kFloats, lanes[0].data());
  hn::StoreU(b, kFloats, lanes[1].data());
  hn::StoreU(c, kFloats, lanes[2].data());
  for (size_t i = 0; i < hn::Lanes(kFloats); ++i) {
    lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  }
  return hn::LoadU(kFloats, lanes[0].data());
#endif
}

// c - a * b, likewise.
HWY_INLINE Floats fused_less(Floats a, Floats b, Floats c) {
#if HWY_NATIVE_FMA
  return hn::NegMulAdd(a, b, c);
#else
  return fused(hn::Neg(a), b, c);
#endif
}

// a / b, or 0 where b is far too small for any block type to tell from zero.
HWY_INLINE Floats ratio(Floats a, Floats b) {
  const auto usable = hn::Abs(b) > splat(0x1p-60F);
  return hn::IfThenElseZero(usable, a / hn::IfThenElse(usable, b, splat(1)));
}

HWY_INLINE Floats clamp(Floats values, float lowest, float highest) {
  return hn::Min(hn::Max(values, splat(lowest)), splat(highest));
}

// Nearest to value * factor. Halves go to even, and no result is -0.
HWY_INLINE Floats nearest_integer(Floats value, Floats factor, float lowest, float highest) {
  // Floats from 2^23 to 2^24 are the integers, so adding this and taking it away again rounds.
  constexpr float kIntegral = 0x1.8p23F;
  return clamp(fused(value, factor, splat(kIntegral)), kIntegral + lowest, kIntegral + highest) -
         splat(kIntegral);
}
HWY_INLINE Floats nearest_integer(Floats value, float lowest, float highest) {
  return nearest_integer(value, splat(1), lowest, highest);
}

// The largest power of two that is at most the magnitude, or 0 for a subnormal.
HWY_INLINE Floats binade(Floats values) {
  return hn::And(values, hn::BitCast(kFloats, splat_word(0x7F800000)));
}

// The nearest finite F16, and never -0.
HWY_INLINE Floats nearest_f16(Floats values) {
  const Floats held = clamp(values, -kLargestF16, kLargestF16);
  const Floats coarse = hn::Max(binade(held), splat(0x1p-14F)) * splat(0x1.8p13F);
  return (held + coarse) - coarse;
}

// Of values that F16 holds exactly.
HWY_INLINE Words f16_bits(Floats values) {
  // This gives the magnitude F16's bias, and makes its subnormals ours.
  const Words magnitude = hn::BitCast(kWords, hn::Abs(values) * splat(0x1p-112F));
  const Words sign = hn::ShiftRight<16>(hn::BitCast(kWords, values)) & splat_word(0x8000);
  return sign | hn::ShiftRight<13>(magnitude);
}

// The nearest BF16 in the upper half of each word; the lower half is left over from rounding.
// Highway's own conversion truncates.
HWY_INLINE Words round_to_bf16(Floats values) {
  const Words bits = hn::BitCast(kWords, values);
  const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  return hn::Add(hn::Add(bits, hn::Set(kWords, 0x7FFF)), odd);
}

// From each of a vector's worth of bytes, `count` bits from bit `first` up.
HWY_INLINE Words bits_at(const uint8_t* bytes, size_t first, size_t count) {
  const Words wide = hn::PromoteTo(kWords, hn::LoadU(kOctets, bytes));
  return hn::And(hn::ShiftRightSame(wide, static_cast<int>(first)),
                 hn::Set(kWords, (1U << count) - 1));
}

HWY_INLINE Words nibbles_at(const uint8_t* bytes, size_t first) { return bits_at(bytes, first, 4); }

HWY_INLINE Floats to_floats(Words codes) {
  return hn::ConvertTo(kFloats, hn::BitCast(kInts, codes));
}

// Of whole numbers, in two's complement.
HWY_INLINE Words to_words(Floats values) {
  return hn::BitCast(kWords, hn::ConvertTo(kInts, values));
}

HWY_INLINE Words choose(Mask condition, Words yes, Words no) {
  return hn::IfThenElse(hn::RebindMask(kWords, condition), yes, no);
}
HWY_INLINE Floats choose(Mask condition, Floats yes, Floats no) {
  return hn::IfThenElse(condition, yes, no);
}

// Each lane's entry of a table whose first kSize entries are in use.
template <size_t kSize>
HWY_INLINE Floats look_up(const std::array<float, kMaxLanes>& table, Words indices) {
  if constexpr (kSize <= kLanes) {
    return hn::TableLookupLanes(hn::LoadU(kFloats, table.data()),
                                hn::IndicesFromVec(kFloats, indices));
  } else if constexpr (kSize <= 2 * kLanes) {
    const auto within = hn::IndicesFromVec(kFloats, indices & splat_word(kLanes - 1));
    return choose(hn::RebindMask(kFloats, hn::TestBit(indices, splat_word(kLanes))),
                  hn::TableLookupLanes(hn::LoadU(kFloats, &table[kLanes]), within),
                  hn::TableLookupLanes(hn::LoadU(kFloats, table.data()), within));
  } else {
    return hn::GatherIndex(kFloats, table.data(), hn::BitCast(kInts, indices));
  }
}

// Loads and stores at any address: Highway's unaligned operations copy bytes on every target.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_lanes(Tag tag, const uint8_t* from) {
  return hn::LoadU(tag, reinterpret_cast<const hn::TFromD<Tag>*>(from));
}

template <class Tag>
HWY_INLINE void store_lanes(hn::Vec<Tag> vector, Tag tag, uint8_t* to) {
  hn::StoreU(vector, tag, reinterpret_cast<hn::TFromD<Tag>*>(to));
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
