#include "quant/nibble_planes.h"

#include "quant/small_floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/nibble_planes.cc"
#include <hwy/foreach_target.h>

#include "quant/narrow_floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

template <NibbleKind kKind>
HWY_INLINE Floats value_of(Words code) {
  return kKind == NibbleKind::kInt4 ? to_floats(code - splat_word(8)) : e2m1_values(code);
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

// A zero exponent stands for 2^-127, which as an F32 is subnormal.
void widen_e8m0(Bytes exponents, std::span<float> out) {
  size_t i = 0;
  for (; i + hn::Lanes(kFloats) <= out.size(); i += hn::Lanes(kFloats)) {
    const Words bits = hn::ShiftLeft<23>(hn::PromoteTo(kWords, hn::LoadU(kOctets, &exponents[i])));
    hn::StoreU(hn::BitCast(kFloats, hn::Max(bits, hn::Set(kWords, 1U << 22))), kFloats, &out[i]);
  }
  for (; i < out.size(); ++i) out[i] = from_e8m0(exponents[i]);
}

void unpack_bf16(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out) {
  if (kind == NibbleKind::kInt4) {
    unpack<NibbleKind::kInt4, true>(codes, scales, out);
  } else {
    unpack<NibbleKind::kE2M1, true>(codes, scales, out);
  }
}

template <size_t kScaleBytes>
HWY_INLINE void repack_runs(Bytes codes, Bytes scales, MutableBytes out) {
  const size_t runs = codes.size() / kRunCodeBytes;
  const auto put_block = [&](size_t run, const uint8_t* nibbles) {
    uint8_t* block = &out[run * (kScaleBytes + kRunCodeBytes)];
    std::memcpy(block, &scales[run * kScaleBytes], kScaleBytes);
    std::memcpy(block + kScaleBytes, nibbles, kRunCodeBytes);
  };
  std::array<uint8_t, 4 * kRunCodeBytes> moved;
  size_t run = 0;
#if HWY_TARGET != HWY_SCALAR
  // Interleaving works within 16 bytes, which is one run.
  const hn::CappedTag<uint8_t, moved.size()> bytes;
  const hn::Repartition<uint16_t, decltype(bytes)> pairs;
  for (const size_t step = hn::Lanes(bytes) / kRunCodeBytes; run + step <= runs; run += step) {
    const auto both = hn::LoadU(bytes, &codes[run * kRunCodeBytes]);
    const auto even = hn::And(both, hn::Set(bytes, 15));
    const auto odd = hn::ShiftRight<4>(both);
    const auto late = hn::ShiftLeft<4>(hn::BitCast(pairs, hn::InterleaveUpper(bytes, even, odd)));
    hn::StoreU(hn::Or(hn::InterleaveLower(bytes, even, odd), hn::BitCast(bytes, late)), bytes,
               moved.data());
    for (size_t i = 0; i < step; ++i) put_block(run + i, &moved[i * kRunCodeBytes]);
  }
#endif
  for (; run < runs; ++run) {
    const auto code = [&](size_t j) {
      return (codes[run * kRunCodeBytes + j / 2] >> (j % 2 * 4)) & 15;
    };
    for (size_t j = 0; j < kRunCodeBytes; ++j) moved[j] = code(j) | code(j + 16) << 4;
    put_block(run, moved.data());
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
HWY_EXPORT(widen_e8m0);
HWY_EXPORT(repack);

void decode_e8m0(Bytes exponents, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(widen_e8m0)(exponents, out);
}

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
