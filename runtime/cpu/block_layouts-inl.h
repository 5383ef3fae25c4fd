// The block layouts with a row in each lane. Callers unroll their loops, so all arithmetic on a
// weight's index is free. Included once per target.
#if defined(KCONV_BLOCK_LAYOUTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_BLOCK_LAYOUTS_INL_H
#undef KCONV_BLOCK_LAYOUTS_INL_H
#else
#define KCONV_BLOCK_LAYOUTS_INL_H
#endif

#include "runtime/cpu/byte_dot-inl.h"
#include "runtime/layouts/tables.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

#if KCONV_HAS_BYTE_DOT

HWY_INLINE Words shifted_down(Words words, unsigned bits) {
  return hn::ShiftRightSame(words, static_cast<int>(bits));
}
HWY_INLINE Words shifted_up(Words words, unsigned bits) {
  return hn::ShiftLeftSame(words, static_cast<int>(bits));
}
HWY_INLINE Words larger(Words a, Words b) { return hn::Max(a, b); }

HWY_INLINE Floats from_f32_bits(Words bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE Floats from_f16_bits(Words bits) {
  return hn::PromoteTo(
      kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), hn::TruncateTo(kHalves, bits)));
}

HWY_INLINE Floats signed_byte(Words words, unsigned k) {
  return hn::ConvertTo(kFloats,
                       hn::ShiftRight<24>(hn::BitCast(kInts, shifted_up(words, 24 - 8 * k))));
}
HWY_INLINE Floats unless_equal(Words words, uint32_t number, Floats floats) {
  return hn::IfThenZeroElse(hn::RebindMask(kFloats, words == splat_word(number)), floats);
}

HWY_INLINE Words add_bytes(Words a, Words b) {
  return hn::BitCast(kWords, hn::BitCast(kBytes, a) + hn::BitCast(kBytes, b));
}
HWY_INLINE Words bytes_above(Words words, uint8_t limit) {
  const ByteLanes excess = hn::SaturatedSub(hn::BitCast(kBytes, words), hn::Set(kBytes, limit));
  return hn::BitCast(kWords, hn::Min(excess, hn::Set(kBytes, 1)));
}

HWY_INLINE Words look_up_nibbles(const ByteTable& table, Words words, unsigned bit) {
  return hn::TableLookupBytes(hn::LoadDup128(kWords, table.data()),
                              shifted_down(words, bit) & splat_word(0x0F0F0F0F));
}

// `bit` is a multiple of 4.
HWY_INLINE Words choose_bytes(Words bits, unsigned bit, Words yes, Words no) {
  static constexpr std::array<uint32_t, 4> kFirstBytes{0, 0x04040404, 0x08080808, 0x0C0C0C0C};
  const Words places =
      hn::LoadDup128(kWords, kFirstBytes.data()) + splat_word(bit / 8 * 0x01010101);
  const ByteLanes spread =
      hn::TableLookupBytes(hn::BitCast(kBytes, bits), hn::BitCast(kBytes, places));
  const auto is_set = hn::TestBit(spread, hn::BitCast(kBytes, splat_word(0x08040201U << bit % 8)));
  return hn::BitCast(kWords,
                     hn::IfThenElse(is_set, hn::BitCast(kBytes, yes), hn::BitCast(kBytes, no)));
}

HWY_INLINE Words gather(const uint32_t* words, Words indices) {
  return hn::GatherIndex(kWords, words, hn::BitCast(kInts, indices));
}

// A block of each row, among their transposed words. It starts `skew` bytes into the first.
template <bool kIsAligned>
struct BlockWords {
  HWY_INLINE Words word(size_t byte) const {
    const size_t within = (kIsAligned ? 0 : skew) + byte % 4;
    const uint32_t* low = words + within / 4 * kLanes + byte / 4 * kLanes;
    if (kIsAligned && within == 0) return hn::Load(kWords, low);
    return join_words(hn::Load(kWords, low), hn::Load(kWords, low + kLanes), within % 4 * 8);
  }

  const uint32_t* words;
  size_t skew;
};

#define KCONV_LANES HWY_INLINE
#include "runtime/layouts/layouts.inc"
#undef KCONV_LANES

#endif

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
