#include "quant/nibble_planes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/nibble_planes.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

template <NibbleKind kKind>
HWY_INLINE Floats value_of(Words code) {
  if constexpr (kKind == NibbleKind::kInt4) {
    return hn::ConvertTo(kFloats, hn::Sub(hn::BitCast(kInts, code), hn::Set(kInts, 8)));
  } else {
    // Placed at the top of an F32's mantissa, codes 1 to 7 count 0.75, 1, 1.5, 2, 3, 4, 6 from the
    // exponent of one half. Only code 1 needs mending, and code 0.
    const Words magnitude = hn::And(code, hn::Set(kWords, 7));
    const Words half = hn::Set(kWords, 0x3F000000);
    const Words normal = hn::Add(hn::ShiftLeft<22>(magnitude), half);
    Words bits = hn::IfThenElse(hn::Eq(magnitude, hn::Set(kWords, 1)), half, normal);
    bits = hn::IfThenZeroElse(hn::Eq(magnitude, hn::Zero(kWords)), bits);
    return hn::BitCast(kFloats, hn::Or(bits, hn::ShiftLeft<28>(hn::Xor(code, magnitude))));
  }
}

// Each lane takes one byte of codes and gives that byte's two weights.
template <NibbleKind kKind, bool kToBf16>
HWY_INLINE void unpack(Bytes codes, std::span<const float> scales, MutableBytes out) {
  for (size_t run = 0; run < scales.size(); ++run) {
    const Floats scale = splat(scales[run]);
    for (size_t j = 0; j < kRunCodeBytes; j += hn::Lanes(kFloats)) {
      const size_t at = run * kRunCodeBytes + j;
      const Words pairs = hn::PromoteTo(kWords, hn::LoadU(kOctets, &codes[at]));
      const Floats even = hn::Mul(value_of<kKind>(hn::And(pairs, hn::Set(kWords, 15))), scale);
      const Floats odd = hn::Mul(value_of<kKind>(hn::ShiftRight<4>(pairs)), scale);
      if constexpr (kToBf16) {
        const Words upper = hn::And(round_to_bf16(odd), hn::Set(kWords, 0xFFFF0000));
        store_lanes(hn::Or(hn::ShiftRight<16>(round_to_bf16(even)), upper), kWords, &out[4 * at]);
      } else {
        hn::StoreInterleaved2(even, odd, kFloats, reinterpret_cast<float*>(&out[8 * at]));
      }
    }
  }
}

void unpack_f32(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out) {
  if (kind == NibbleKind::kInt4) {
    unpack<NibbleKind::kInt4, false>(codes, scales, out);
  } else {
    unpack<NibbleKind::kE2M1, false>(codes, scales, out);
  }
}

void unpack_bf16(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out) {
  if (kind == NibbleKind::kInt4) {
    unpack<NibbleKind::kInt4, true>(codes, scales, out);
  } else {
    unpack<NibbleKind::kE2M1, true>(codes, scales, out);
  }
}

// Source bytes k and k + 8 hold the four weights of block bytes 2k and 2k + 1.
template <size_t kScaleBytes>
HWY_INLINE void repack_runs(Bytes codes, Bytes scales, MutableBytes out) {
  const hn::CappedTag<uint16_t, 8> pairs;
  const hn::Rebind<uint8_t, decltype(pairs)> octets;
  const auto nibble_of_each_byte = hn::Set(pairs, 0x0F0F);
  for (size_t run = 0; run < codes.size() / kRunCodeBytes; ++run) {
    uint8_t* block = &out[run * (kScaleBytes + kRunCodeBytes)];
    std::memcpy(block, &scales[run * kScaleBytes], kScaleBytes);
    for (size_t k = 0; k < 8; k += hn::Lanes(pairs)) {
      const uint8_t* from = &codes[run * kRunCodeBytes + k];
      const auto early = hn::PromoteTo(pairs, hn::LoadU(octets, from));
      const auto late = hn::PromoteTo(pairs, hn::LoadU(octets, from + 8));
      const auto low = hn::And(hn::Or(early, hn::ShiftLeft<4>(early)), nibble_of_each_byte);
      const auto high = hn::And(hn::Or(late, hn::ShiftLeft<4>(late)), nibble_of_each_byte);
      store_lanes(hn::Or(low, hn::ShiftLeft<4>(high)), pairs, block + kScaleBytes + 2 * k);
    }
  }
}

void repack(Bytes codes, Bytes scales, size_t scale_bytes, MutableBytes out) {
  if (scale_bytes == 1) {
    repack_runs<1>(codes, scales, out);
  } else {
    repack_runs<2>(codes, scales, out);
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(unpack_f32);
HWY_EXPORT(unpack_bf16);
HWY_EXPORT(repack);

void unpack_to_f32(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out) {
  HWY_DYNAMIC_DISPATCH(unpack_f32)(kind, codes, scales, out);
}

void unpack_to_bf16(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out) {
  HWY_DYNAMIC_DISPATCH(unpack_bf16)(kind, codes, scales, out);
}

void repack_to_blocks(Bytes codes, Bytes scales, size_t scale_bytes, MutableBytes out) {
  HWY_DYNAMIC_DISPATCH(repack)(codes, scales, scale_bytes, out);
}

}  // namespace kconv
#endif
