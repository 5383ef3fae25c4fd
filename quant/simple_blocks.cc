#include "quant/simple_blocks.h"

#include "quant/floats.h"
#include "quant/small_floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/simple_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Q4_0, Q4_1, Q5_0 and Q5_1: f16 d; f16 m if affine; u32 of fifth bits if five bits; then 16 bytes,
// where byte j holds the low four bits of weights j and j + 16.
template <int kBits, bool kAffine>
struct NibbleBlock {
  static constexpr size_t kFifthBitsAt = kAffine ? 4 : 2;
  static constexpr size_t kNibblesAt = kFifthBitsAt + (kBits == 5 ? 4 : 0);
  static constexpr size_t kBytes = kNibblesAt + 16;
  static constexpr int kLowest = kAffine ? 0 : -(1 << (kBits - 1));
  static constexpr CodeRange kRange{kLowest, kLowest + (1 << kBits) - 1};

  static void decode(Bytes in, std::span<float> out) {
    for (size_t b = 0; b < out.size() / 32; ++b) {
      const Bytes block = in.subspan(b * kBytes, kBytes);
      const float d = from_f16(load<uint16_t>(block.data()));
      const float m = kAffine ? from_f16(load<uint16_t>(&block[2])) : 0;
      const uint32_t fifth_bits = kBits == 5 ? load<uint32_t>(&block[kFifthBitsAt]) : 0;
      for (uint32_t i = 0; i < 32; i += hn::Lanes(kFloats)) {
        Words code = nibbles_at(&block[kNibblesAt + i % 16], size_t{4} * (i / 16));
        if constexpr (kBits == 5) {
          const Words bit =
              hn::And(hn::Set(kWords, fifth_bits) >> hn::Iota(kWords, i), hn::Set(kWords, 1));
          code = hn::Or(code, hn::ShiftLeft<4>(bit));
        }
        const Floats scaled = hn::Mul(splat(d), hn::Add(to_floats(code), splat(kLowest)));
        hn::StoreU(kAffine ? hn::Add(scaled, splat(m)) : scaled, kFloats, &out[b * 32 + i]);
      }
    }
  }

  static HWY_INLINE Grids search(const Batch<32>& batch) {
    if constexpr (kAffine) {
      static constexpr std::array<Batch<32>::Overhang, 7> kTrials{
          {{0, 0}, {0.4F, 0}, {0, 0.4F}, {0.3F, 0.3F}, {-0.3F, 0}, {0, -0.3F}, {-0.25F, -0.25F}}};
      return batch.fit_affine(kRange.highest, kLargestF16, kTrials);
    } else {
      // A shift of 1 finds the grid of weights that were once rounded to symmetric integers.
      static constexpr std::array kShifts{0.0F, 1.0F, 0.6F, 0.3F, -0.25F, -0.5F, -0.8F};
      return {.scale = batch.fit_symmetric(kRange, kShifts)};
    }
  }

  static void encode_batch(const float* weights, uint8_t* out) {
    const Batch<32> batch(weights);
    Grids grids = search(batch);
    for (size_t b = 0; b < kBatchSubBlocks; ++b) {
      const uint16_t d = to_f16_saturated(grids.scale[b]);
      store(out + b * kBytes, d);
      grids.scale[b] = from_f16(d);
      if constexpr (kAffine) {
        const uint16_t m = to_f16_saturated(grids.offset[b]);
        store(out + b * kBytes + 2, m);
        grids.offset[b] = from_f16(m);
      }
    }
    const Batch<32>::Codes all_codes = batch.codes(grids, kRange);
    for (size_t b = 0; b < kBatchSubBlocks; ++b) {
      const uint8_t* codes = &all_codes[b * 32];
      uint8_t* block = out + b * kBytes;
      for (size_t j = 0; j < 16; ++j) {
        block[kNibblesAt + j] = static_cast<uint8_t>((codes[j] & 15) | (codes[j + 16] << 4));
      }
      if constexpr (kBits == 5) {
        uint32_t fifth_bits = 0;
        for (uint32_t i = 0; i < 32; ++i) fifth_bits |= static_cast<uint32_t>(codes[i] >> 4) << i;
        store(block + kFifthBitsAt, fifth_bits);
      }
    }
  }

  static HWY_INLINE void encode(std::span<const float> in, MutableBytes out) {
    for_each_batch<Batch<32>::kTotalWeights, kBatchSubBlocks * kBytes>(in, out, encode_batch);
  }
};

void from_q4_0(Bytes in, std::span<float> out) { NibbleBlock<4, false>::decode(in, out); }
void from_q4_1(Bytes in, std::span<float> out) { NibbleBlock<4, true>::decode(in, out); }
void from_q5_0(Bytes in, std::span<float> out) { NibbleBlock<5, false>::decode(in, out); }
void from_q5_1(Bytes in, std::span<float> out) { NibbleBlock<5, true>::decode(in, out); }
void to_q4_0(std::span<const float> in, MutableBytes out) {
  NibbleBlock<4, false>::encode(in, out);
}
void to_q4_1(std::span<const float> in, MutableBytes out) { NibbleBlock<4, true>::encode(in, out); }
void to_q5_0(std::span<const float> in, MutableBytes out) {
  NibbleBlock<5, false>::encode(in, out);
}
void to_q5_1(std::span<const float> in, MutableBytes out) { NibbleBlock<5, true>::encode(in, out); }

// Q8_0: f16 d; 32 signed bytes.
constexpr size_t kQ8_0Bytes = 34;

void from_q8_0(Bytes in, std::span<float> out) {
  for (size_t b = 0; b < out.size() / 32; ++b) {
    const float d = from_f16(load<uint16_t>(&in[b * kQ8_0Bytes]));
    const auto codes = load<std::array<int8_t, 32>>(&in[b * kQ8_0Bytes + 2]);
    for (size_t i = 0; i < 32; ++i) out[b * 32 + i] = d * static_cast<float>(codes[i]);
  }
}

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

// A block for each lane.
constexpr size_t kQ8_0Batch = hn::MaxLanes(kFloats);

template <class Rounding>
void encode_q8_0_batch(const float* weights, uint8_t* out) {
  const hn::Rebind<int8_t, FloatTag> signed_octets;
  std::array<float, kQ8_0Batch> scales;
  std::array<float, kQ8_0Batch> inverses;
  const Floats d = hn::Div(block_peaks<kQ8_0Batch>(weights), splat(127));
  hn::StoreU(d, kFloats, scales.data());
  hn::StoreU(Rounding::invert(d), kFloats, inverses.data());
  std::array<uint16_t, kQ8_0Batch> halves;
  encode_f16(scales, writable_bytes(std::span<uint16_t>(halves)));
  for (size_t b = 0; b < kQ8_0Batch; ++b) {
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
  for_each_batch<32 * kQ8_0Batch, kQ8_0Bytes * kQ8_0Batch>(in, out, encode_q8_0_batch<Rounding>);
}

void to_q8_0(std::span<const float> in, MutableBytes out) {
  encode_q8_0_blocks<HalvesOutward>(in, out);
}
void to_q8_0_even(std::span<const float> in, MutableBytes out) {
  encode_q8_0_blocks<HalvesToEven>(in, out);
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(q4_0)
KCONV_DISPATCH_CODEC(q4_1)
KCONV_DISPATCH_CODEC(q5_0)
KCONV_DISPATCH_CODEC(q5_1)
KCONV_DISPATCH_CODEC(q8_0)

HWY_EXPORT(to_q8_0_even);
void encode_q8_0_even(std::span<const float> in, MutableBytes out) {
  HWY_DYNAMIC_DISPATCH(to_q8_0_even)(in, out);
}
}  // namespace kconv
#endif
