// Every block type as integer codes on a grid, for a row in each lane. A layout is made from one
// block of each row. codes(i) has a byte for each of weights i to i + 3, and grid(i) holds for the
// kRun weights from i. Callers unroll their loops, so all arithmetic on i is free. The layouts are
// in docs/block-types.md. Included once per target.
#if defined(KCONV_BLOCK_LAYOUTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_BLOCK_LAYOUTS_INL_H
#undef KCONV_BLOCK_LAYOUTS_INL_H
#else
#define KCONV_BLOCK_LAYOUTS_INL_H
#endif

#include "quant/codec.h"
#include "runtime/cpu/byte_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

#if KCONV_HAS_BYTE_DOT

// A weight is scale * code + offset.
struct CodeGrid {
  static HWY_INLINE CodeGrid around(Floats scale, float zero) {
    return {scale, scale * splat(-zero)};
  }

  Floats scale, offset;
};

HWY_INLINE Words shifted_down(Words words, size_t bits) {
  return hn::ShiftRightSame(words, static_cast<int>(bits));
}
HWY_INLINE Words each_byte(uint32_t value) { return splat_word(value * 0x01010101); }

HWY_INLINE Floats from_f16_bits(Words bits) {
  return hn::PromoteTo(
      kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), hn::TruncateTo(kHalves, bits)));
}

HWY_INLINE Words look_up_bytes(const std::array<uint8_t, 16>& table, Words indices) {
  return hn::BitCast(kWords, hn::TableLookupBytes(hn::LoadDup128(kBytes, table.data()),
                                                  hn::BitCast(kBytes, indices)));
}

// Byte k is that of `yes` where bit `bit + k` of `bits` is set. `bit` is a multiple of 4.
HWY_INLINE Words choose_bytes(Words bits, size_t bit, Words yes, Words no) {
  static constexpr std::array<uint32_t, 4> kFirstBytes{0, 0x04040404, 0x08080808, 0x0C0C0C0C};
  const Words places = hn::LoadDup128(kWords, kFirstBytes.data()) + each_byte(bit / 8);
  const ByteLanes spread =
      hn::TableLookupBytes(hn::BitCast(kBytes, bits), hn::BitCast(kBytes, places));
  const auto is_set = hn::TestBit(spread, hn::BitCast(kBytes, splat_word(0x08040201U << bit % 8)));
  return hn::BitCast(kWords,
                     hn::IfThenElse(is_set, hn::BitCast(kBytes, yes), hn::BitCast(kBytes, no)));
}

// A block of each row, among their transposed words. It starts `skew` bytes into the first.
template <bool kIsAligned>
struct LaneBlock {
  HWY_INLINE Words word(size_t byte) const {
    const size_t within = (kIsAligned ? 0 : skew) + byte % 4;
    const uint32_t* low = words + within / 4 * kLanes + byte / 4 * kLanes;
    if (kIsAligned && within == 0) return hn::Load(kWords, low);
    return join_words(hn::Load(kWords, low), hn::Load(kWords, low + kLanes), within % 4 * 8);
  }
  // `count` bits from bit `bit`, counted from the start of `byte`.
  HWY_INLINE Words field(size_t byte, size_t bit, size_t count) const {
    const size_t at = 8 * byte + bit;
    const size_t first = at % 32 + count <= 32 ? at / 32 * 4 : at / 8;
    return shifted_down(word(first), at - 8 * first) & splat_word((1U << count) - 1);
  }
  HWY_INLINE Floats number(size_t byte, size_t bit, size_t count) const {
    return to_floats(field(byte, bit, count));
  }
  HWY_INLINE Floats f16(size_t byte) const { return from_f16_bits(word(byte)); }
  // From each of four bytes, `count` bits from `bit`, moved to bit `to`.
  HWY_INLINE Words fields(size_t byte, size_t bit, size_t count, size_t to = 0) const {
    const Words moved = bit >= to ? shifted_down(word(byte), bit - to)
                                  : hn::ShiftLeftSame(word(byte), static_cast<int>(to - bit));
    return moved & each_byte(((1U << count) - 1) << to);
  }
  // Of 32 weights in 16 bytes, where byte j holds weights j and j + 16.
  HWY_INLINE Words nibbles(size_t byte, size_t i) const {
    return fields(byte + i % 16, 4 * (i / 16 % 2), 4);
  }
  // Of 256 weights in 64 bytes.
  HWY_INLINE Words pairs(size_t byte, size_t i, size_t to = 0) const {
    return fields(byte + 32 * (i / 128) + i % 32, 2 * (i / 32 % 4), 2, to);
  }

  const uint32_t* words;
  size_t skew;
};

template <uint32_t kId, size_t kRunWeights, uint32_t kLargest>
struct Layout : LaneBlock<find_codec(kId)->block_bytes % 4 == 0> {
  static constexpr const Codec& kCodec = *find_codec(kId);
  // GCC does not see through the reference in time to unroll a loop.
  static constexpr size_t kWeights = kCodec.block_weights;
  static constexpr size_t kBlockBytes = kCodec.block_bytes;
  static constexpr size_t kRun = kRunWeights;
  static constexpr uint32_t kLargestCode = kLargest;
};

consteval uint32_t id_of(std::string_view name) { return codec_named(name).gguf_id; }

template <uint32_t kId, size_t kBits, bool kAffine>
struct NibbleLayout : Layout<kId, 32, (1U << kBits) - 1> {
  static constexpr size_t kFifthBitsAt = kAffine ? 4 : 2;

  HWY_INLINE CodeGrid grid(size_t /*i*/) const {
    return kAffine ? CodeGrid{this->f16(0), this->f16(2)}
                   : CodeGrid::around(this->f16(0), 1U << (kBits - 1));
  }
  HWY_INLINE Words codes(size_t i) const {
    if constexpr (kBits == 4) return this->nibbles(kFifthBitsAt, i);
    const Words low = this->nibbles(kFifthBitsAt + 4, i);
    return choose_bytes(this->word(kFifthBitsAt), i,
                        hn::BitCast(kWords, hn::BitCast(kBytes, low) + hn::Set(kBytes, 16)), low);
  }
};

template <uint32_t kId>
struct ByteLayout : Layout<kId, 32, 255> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const { return CodeGrid::around(this->f16(0), 128); }
  HWY_INLINE Words codes(size_t i) const {
    return this->word(ByteLayout::kBlockBytes - 32 + i) ^ each_byte(128);
  }
};

struct Q2KLayout : Layout<id_of("Q2_K"), 16, 3> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    return {f16(80) * number(i / 16, 0, 4), hn::Neg(f16(82)) * number(i / 16, 4, 4)};
  }
  HWY_INLINE Words codes(size_t i) const { return pairs(16, i); }
};

// The byte of a word that has one for each of four runs.
HWY_INLINE Floats byte_number(Words bytes, size_t run) {
  return to_floats(shifted_down(bytes, 8 * (run % 4)) & splat_word(255));
}

struct Q3KLayout : Layout<id_of("Q3_K"), 16, 7> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    const size_t four = i / 64;
    const Words scales =
        fields(96 + 4 * (four % 2), 4 * (four / 2), 4) | fields(104, 2 * four, 2, 4);
    return CodeGrid::around(f16(108) * (byte_number(scales, i / 16) - splat(32)), 4);
  }
  HWY_INLINE Words codes(size_t i) const { return pairs(32, i) | fields(i % 32, i / 32, 1, 2); }
};

template <uint32_t kId, size_t kBits>
struct AffineKLayout : Layout<kId, 32, (1U << kBits) - 1> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    const Words scales =
        i < 128 ? this->fields(4, 0, 6) : this->fields(12, 0, 4) | this->fields(4, 6, 2, 4);
    const Words minimums =
        i < 128 ? this->fields(8, 0, 6) : this->fields(12, 4, 4) | this->fields(8, 6, 2, 4);
    return {this->f16(0) * byte_number(scales, i / 32),
            hn::Neg(this->f16(2)) * byte_number(minimums, i / 32)};
  }
  HWY_INLINE Words codes(size_t i) const {
    const Words low =
        this->fields((kBits == 5 ? 48 : 16) + 32 * (i / 64) + i % 32, 4 * (i / 32 % 2), 4);
    return kBits == 5 ? low | this->fields(16 + i % 32, i / 32, 1, 4) : low;
  }
};

struct Q6KLayout : Layout<id_of("Q6_K"), 16, 63> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    const auto high = hn::ShiftLeftSame(hn::BitCast(kInts, word(192 + 4 * (i / 64))),
                                        static_cast<int>(24 - 8 * (i / 16 % 4)));
    return CodeGrid::around(f16(208) * hn::ConvertTo(kFloats, hn::ShiftRight<24>(high)), 32);
  }
  HWY_INLINE Words codes(size_t i) const {
    return fields(64 * (i / 128) + i % 64, 4 * (i / 64 % 2), 4) | pairs(128, i, 4);
  }
};

// The levels of IQ4_NL and IQ4_XS, plus 128.
inline constexpr std::array<uint8_t, 16> kTableCodes{1,   24,  45,  63,  79,  93,  106, 118,
                                                     129, 141, 153, 166, 181, 197, 217, 241};

struct Iq4NlLayout : Layout<id_of("IQ4_NL"), 32, 255> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const { return CodeGrid::around(f16(0), 128); }
  HWY_INLINE Words codes(size_t i) const { return look_up_bytes(kTableCodes, nibbles(2, i)); }
};

struct Iq4XsLayout : Layout<id_of("IQ4_XS"), 32, 255> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    const Words scale = field(4, 4 * (i / 32), 4) | hn::ShiftLeft<4>(field(2, 2 * (i / 32), 2));
    return CodeGrid::around(f16(0) * (to_floats(scale) - splat(32)), 128);
  }
  HWY_INLINE Words codes(size_t i) const {
    return look_up_bytes(kTableCodes, nibbles(8 + 16 * (i / 32), i));
  }
};

// Twice the E2M1 values, plus 12.
inline constexpr std::array<uint8_t, 16> kFp4Codes{12, 13, 14, 15, 16, 18, 20, 24,
                                                   12, 11, 10, 9,  8,  6,  4,  0};

struct Mxfp4Layout : Layout<id_of("MXFP4"), 32, 24> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const {
    const Words scale = hn::Max(hn::ShiftLeft<23>(field(0, 0, 8)), splat_word(1U << 22));
    return CodeGrid::around(hn::BitCast(kFloats, scale) * splat(0.5F), 12);
  }
  HWY_INLINE Words codes(size_t i) const { return look_up_bytes(kFp4Codes, nibbles(1, i)); }
};

struct Nvfp4Layout : Layout<id_of("NVFP4"), 16, 24> {
  // E4M3 is the top of an F16 that is 256 times too small. The byte for NaN reads as 0.
  HWY_INLINE CodeGrid grid(size_t i) const {
    const Floats scale = from_f16_bits(hn::ShiftLeft<7>(field(i / 16, 0, 7))) * splat(128);
    return CodeGrid::around(hn::IfThenZeroElse(number(i / 16, 0, 8) == splat(127), scale), 12);
  }
  HWY_INLINE Words codes(size_t i) const {
    return look_up_bytes(kFp4Codes, fields(4 + 8 * (i / 16) + i % 8, 4 * (i / 8 % 2), 4));
  }
};

struct Tq1Layout : Layout<id_of("TQ1_0"), 32, 2> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const { return CodeGrid::around(f16(52), 1); }
  HWY_INLINE Words codes(size_t i) const {
    const size_t first = i < 160 ? 0 : (i < 240 ? 32 : 48);
    const size_t bytes = i < 160 ? 32 : (i < 240 ? 16 : 4);
    ByteLanes fraction = hn::BitCast(kBytes, word(first + i % bytes));
#pragma GCC unroll 4
    for (size_t digit = 0; digit < (i - 5 * first) / bytes; ++digit) {
      fraction = fraction + fraction + fraction;
    }
    const ByteLanes one = hn::Set(kBytes, 1);
    return hn::BitCast(kWords, hn::Min(hn::SaturatedSub(fraction, hn::Set(kBytes, 85)), one) +
                                   hn::Min(hn::SaturatedSub(fraction, hn::Set(kBytes, 170)), one));
  }
};

struct Tq2Layout : Layout<id_of("TQ2_0"), 32, 3> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const { return CodeGrid::around(f16(64), 1); }
  HWY_INLINE Words codes(size_t i) const { return pairs(0, i); }
};

struct Q1Layout : Layout<id_of("Q1_0"), 32, 2> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const { return CodeGrid::around(f16(0), 1); }
  HWY_INLINE Words codes(size_t i) const {
    return choose_bytes(word(2 + 4 * (i / 32)), i % 32, each_byte(2), each_byte(0));
  }
};

struct Q2Layout : Layout<id_of("Q2_0"), 32, 3> {
  HWY_INLINE CodeGrid grid(size_t /*i*/) const { return CodeGrid::around(f16(0), 1); }
  HWY_INLINE Words codes(size_t i) const {
    const Words byte = field(2 + i / 4, 0, 8);
    const Words halves = byte | hn::ShiftLeft<12>(byte);
    return (halves | hn::ShiftLeft<6>(halves)) & each_byte(3);
  }
};

#endif

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
