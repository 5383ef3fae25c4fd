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

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Every target's lane count divides this.
inline constexpr size_t kMaxLanes = 16;

using FloatTag = hn::CappedTag<float, kMaxLanes>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<hn::Rebind<uint32_t, FloatTag>>;
inline constexpr FloatTag kFloats;
inline constexpr hn::Rebind<uint32_t, FloatTag> kWords;
inline constexpr hn::Rebind<int32_t, FloatTag> kInts;
inline constexpr hn::Rebind<uint16_t, FloatTag> kHalves;
inline constexpr hn::Rebind<uint8_t, FloatTag> kOctets;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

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
