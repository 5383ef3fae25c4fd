#include "quant/byte_blocks.h"

#include "quant/floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/byte_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Q8_0: f16 d; 32 signed bytes. Q8_1 has an f16 sum between them.
constexpr size_t kQ8_0Bytes = 34;

template <size_t kBytes>
HWY_INLINE void decode_bytes(Bytes in, std::span<float> out) {
  for (size_t b = 0; b < out.size() / 32; ++b) {
    const float d = from_f16(load<uint16_t>(&in[b * kBytes]));
    const auto codes = load<std::array<int8_t, 32>>(&in[(b + 1) * kBytes - 32]);
    for (size_t i = 0; i < 32; ++i) out[b * 32 + i] = d * static_cast<float>(codes[i]);
  }
}

void from_q8_0(Bytes in, std::span<float> out) { decode_bytes<kQ8_0Bytes>(in, out); }
void from_q8_1(Bytes in, std::span<float> out) { decode_bytes<kQ8_0Bytes + 2>(in, out); }

// The largest magnitude of each of `kBlocks` blocks, in order, each spread over an equal share of
// the lanes. Merging neighbours takes a fifth of the shuffles of reducing each block by itself.
template <size_t kBlocks>
HWY_INLINE Floats block_peaks(const float* weights) {
  if constexpr (kBlocks == 1) {
    Floats peaks = hn::Abs(hn::LoadU(kFloats, weights));
    for (size_t i = hn::Lanes(kFloats); i < 32; i += hn::Lanes(kFloats)) {
      peaks = hn::Max(peaks, hn::Abs(hn::LoadU(kFloats, weights + i)));
    }
    return peaks;
  } else {
#if HWY_TARGET != HWY_SCALAR
    const Floats early = block_peaks<kBlocks / 2>(weights);
    const Floats late = block_peaks<kBlocks / 2>(weights + 32 * (kBlocks / 2));
    return hn::Max(hn::ConcatEven(kFloats, late, early), hn::ConcatOdd(kFloats, late, early));
#endif
  }
}

struct HalvesOutward {
  static HWY_INLINE Floats invert(Floats d) { return ratio(splat(1), d); }
  static HWY_INLINE auto round(Floats weights, Floats inverse) {
    const Floats scaled = hn::Mul(weights, inverse);
    // With the float just below one half, truncation rounds exact halves outward and no others.
    return hn::ConvertTo(kInts, hn::Add(scaled, hn::CopySign(splat(0x1.FFFFFEp-2F), scaled)));
  }
};

struct HalvesToEven {
  static HWY_INLINE Floats invert(Floats d) {
    return hn::IfThenZeroElse(hn::Eq(d, splat(0)), hn::Div(splat(1), d));
  }
  // The inverse of a tiny d is infinite: zeros then stay zero, and the rest saturate.
  static HWY_INLINE auto round(Floats weights, Floats inverse) {
    return hn::NearestInt(hn::IfThenZeroElse(hn::Eq(weights, splat(0)), hn::Mul(weights, inverse)));
  }
};

// As many blocks as there are lanes.
template <class Rounding>
void encode_q8_0_batch(const float* weights, uint8_t* out) {
  const hn::Rebind<int8_t, FloatTag> signed_octets;
  std::array<float, kLanes> scales;
  std::array<float, kLanes> inverses;
  const Floats d = hn::Div(block_peaks<kLanes>(weights), splat(127));
  hn::StoreU(d, kFloats, scales.data());
  hn::StoreU(Rounding::invert(d), kFloats, inverses.data());
  std::array<uint16_t, kLanes> halves;
  encode_f16(scales, writable_bytes(std::span<uint16_t>(halves)));
  for (size_t b = 0; b < kLanes; ++b) {
    uint8_t* block = out + b * kQ8_0Bytes;
    store(block, halves[b]);
    for (size_t i = 0; i < 32; i += hn::Lanes(kFloats)) {
      const auto codes =
          Rounding::round(hn::LoadU(kFloats, weights + 32 * b + i), splat(inverses[b]));
      store_lanes(hn::DemoteTo(signed_octets, codes), signed_octets, block + 2 + i);
    }
  }
}

template <class Rounding>
HWY_INLINE void encode_q8_0_blocks(std::span<const float> in, MutableBytes out) {
  for (; in.size() >= 32 * kLanes;
       in = in.subspan(32 * kLanes), out = out.subspan(kQ8_0Bytes * kLanes)) {
    encode_q8_0_batch<Rounding>(in.data(), out.data());
  }
  if (in.empty()) return;
  std::array<float, 32 * kLanes> padded{};
  std::array<uint8_t, kQ8_0Bytes * kLanes> blocks;
  std::copy(in.begin(), in.end(), padded.begin());
  encode_q8_0_batch<Rounding>(padded.data(), blocks.data());
  std::copy_n(blocks.begin(), out.size(), out.begin());
}

void to_q8_0(const Rows& rows, MutableBytes out) {
  encode_q8_0_blocks<HalvesOutward>(rows.weights, out);
}
void to_q8_0_even(const Rows& rows, MutableBytes out) {
  encode_q8_0_blocks<HalvesToEven>(rows.weights, out);
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(q8_0)

KCONV_DISPATCH_DECODER(q8_1)
KCONV_DISPATCH_ENCODER(q8_0_even)
}  // namespace kconv
#endif
