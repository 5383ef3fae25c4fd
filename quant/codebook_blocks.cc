#include "quant/codebook_blocks.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/codebook_blocks.cc"
#include <hwy/foreach_target.h>

#include "quant/codebook_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// `count` bits, at most 24, from bit `bit` counted from the start of byte `byte`.
HWY_INLINE uint32_t field_at(const uint8_t* block, size_t byte, size_t bit, size_t count) {
  uint32_t window = 0;
  for (size_t i = 0; 8 * i < bit % 8 + count; ++i) {
    window |= uint32_t{block[byte + bit / 8 + i]} << (8 * i);
  }
  return window >> (bit % 8) & ((1U << count) - 1);
}

HWY_INLINE float odd_multiple(float unit, uint32_t code) {
  return unit * static_cast<float>(2 * code + 1);
}

// The eighth sign is whichever makes the number of negative weights even.
HWY_INLINE uint32_t even_signs(uint32_t seven) { return seven | (std::popcount(seven) & 1) << 7; }

template <size_t kWidth>
HWY_INLINE void decode_signed(const std::array<float, kWidth>& entry, float scale, uint32_t signs,
                              float* out) {
  const hn::CappedTag<float, kWidth> floats;
  const hn::RebindToUnsigned<decltype(floats)> words;
  for (uint32_t i = 0; i < kWidth; i += hn::Lanes(floats)) {
    const auto sign =
        hn::BitCast(floats, hn::ShiftLeft<31>(hn::Set(words, signs) >> hn::Iota(words, i)));
    hn::StoreU(hn::Xor(hn::Set(floats, scale) * hn::LoadU(floats, &entry[i]), sign), floats,
               &out[i]);
  }
}

HWY_INLINE void decode_shifted(const std::array<float, 8>& entry, float scale, uint32_t down,
                               float* HWY_RESTRICT out) {
  const float shift = 0.125F - 0.25F * static_cast<float>(down);
  for (size_t i = 0; i < 8; ++i) out[i] = scale * (entry[i] + shift);
}

// Below, g counts groups of eight weights, e entries and s runs.

// f16 d; the entries' low bytes; for each run a u16 of four entries' high bits, scale and shift.
struct Iq1SBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 50;
  static constexpr CodebookRules kRules{8, 32, 15, 1, Extra::kSharedShift, 1.2F, 2, 0.2F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq1_codebook().entries;
    const float d = f16_at(block);
    for (size_t g = 0; g < 32; ++g) {
      const uint32_t word = load<uint16_t>(&block[34 + 2 * (g / 4)]);
      const uint32_t code = block[2 + g] + 256 * (word >> (3 * (g % 4)) & 7);
      decode_shifted(entries[code], odd_multiple(d, word >> 12 & 7), word >> 15, &out[8 * g]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq1_codebook(), block);
    bits.put_f16(0, runs.d());
    for (size_t g = 0; g < 32; ++g) {
      const Words code = runs.entry_code(g);
      bits.put(2 + g, 0, 8, code);
      bits.put(34 + 2 * (g / 4), 3 * (g % 4), 3, hn::ShiftRight<8>(code));
    }
    for (size_t s = 0; s < 8; ++s) {
      bits.put(34 + 2 * s, 12, 3, runs.scale_code(s));
      bits.put(34 + 2 * s, 15, 1, runs.extra(4 * s));
    }
  }
};

// The entries' low bytes; a nibble for each with its high bits and shift; four u16, each of four
// scales and a nibble of d.
struct Iq1MBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 56;
  static constexpr CodebookRules kRules{8, 16, 15, 1, Extra::kShift, 1.27F, 3, 0.17F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq1_codebook().entries;
    const auto words = load<std::array<uint16_t, 4>>(&block[48]);
    uint16_t d_bits = 0;
    for (size_t k = 0; k < 4; ++k) d_bits |= words[k] >> 12 << (4 * k);
    const float d = from_f16(d_bits);
    for (size_t g = 0; g < 32; ++g) {
      const uint32_t nibble = field_at(block, 32, 4 * g, 4);
      const float scale = odd_multiple(d, words[g / 8] >> (3 * (g / 2 % 4)) & 7);
      decode_shifted(entries[block[g] + 256 * (nibble & 7)], scale, nibble >> 3, &out[8 * g]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq1_codebook(), block);
    for (size_t g = 0; g < 32; ++g) {
      const Words code = runs.entry_code(g);
      bits.put(g, 0, 8, code);
      bits.put(32, 4 * g, 3, hn::ShiftRight<8>(code));
      bits.put(32, 4 * g + 3, 1, runs.extra(g));
    }
    for (size_t s = 0; s < 16; ++s) bits.put(48 + 2 * (s / 4), 3 * (s % 4), 3, runs.scale_code(s));
    for (int k = 0; k < 4; ++k) {
      bits.put(48 + 2 * k, 12, 4, hn::ShiftRightSame(f16_bits(runs.d()), 4 * k));
    }
  }
};

// f16 d; for each run four entries, and a u32 of four times seven signs and the scale.
struct Iq2XxsBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 66;
  static constexpr CodebookRules kRules{8, 32, 31, 0.125F, Extra::kEvenSigns, 36, 5, 0.11F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq2_xxs_codebook().entries;
    const float unit = f16_at(block) * kRules.unit;
    for (size_t g = 0; g < 32; ++g) {
      const uint8_t* record = &block[2 + 8 * (g / 4)];
      const auto word = load<uint32_t>(&record[4]);
      decode_signed(entries[record[g % 4]], odd_multiple(unit, word >> 28),
                    even_signs(word >> (7 * (g % 4)) & 127), &out[8 * g]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq2_xxs_codebook(), block);
    bits.put_f16(0, runs.d());
    for (size_t g = 0; g < 32; ++g) {
      bits.put(2 + 8 * (g / 4) + g % 4, 0, 8, runs.entry_code(g));
      bits.put(6 + 8 * (g / 4), 7 * (g % 4), 7, runs.extra(g));
    }
    for (size_t s = 0; s < 8; ++s) bits.put(6 + 8 * s, 28, 4, runs.scale_code(s));
  }
};

// f16 d; for each group a u16 of its entry and seven signs; a nibble for each scale.
struct Iq2XsBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 74;
  static constexpr CodebookRules kRules{8, 16, 31, 0.125F, Extra::kEvenSigns, 36, 6, 0.08F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq2_xs_codebook().entries;
    const float unit = f16_at(block) * kRules.unit;
    for (size_t g = 0; g < 32; ++g) {
      const uint32_t word = load<uint16_t>(&block[2 + 2 * g]);
      decode_signed(entries[word & 511], odd_multiple(unit, field_at(block, 66, 4 * (g / 2), 4)),
                    even_signs(word >> 9), &out[8 * g]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq2_xs_codebook(), block);
    bits.put_f16(0, runs.d());
    for (size_t g = 0; g < 32; ++g) {
      bits.put(2 + 2 * g, 0, 9, runs.entry_code(g));
      bits.put(2 + 2 * g, 9, 7, runs.extra(g));
    }
    for (size_t s = 0; s < 16; ++s) bits.put(66, 4 * s, 4, runs.scale_code(s));
  }
};

// f16 d; the entries' low bytes; a bit for each sign; the entries' high pairs; a nibble for each
// scale.
struct Iq2SBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 82;
  static constexpr CodebookRules kRules{8, 16, 31, 0.125F, Extra::kSigns, 36, 5, 0.06F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq2_s_codebook().entries;
    const float unit = f16_at(block) * kRules.unit;
    for (size_t g = 0; g < 32; ++g) {
      const uint32_t code = block[2 + g] + 256 * field_at(block, 66, 2 * g, 2);
      decode_signed(entries[code], odd_multiple(unit, field_at(block, 74, 4 * (g / 2), 4)),
                    block[34 + g], &out[8 * g]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq2_s_codebook(), block);
    bits.put_f16(0, runs.d());
    for (size_t g = 0; g < 32; ++g) {
      const Words code = runs.entry_code(g);
      bits.put(2 + g, 0, 8, code);
      bits.put(34 + g, 0, 8, runs.extra(g));
      bits.put(66, 2 * g, 2, hn::ShiftRight<8>(code));
    }
    for (size_t s = 0; s < 16; ++s) bits.put(74, 4 * s, 4, runs.scale_code(s));
  }
};

// f16 d; a byte for each entry; for each run a u32 of four times seven signs and the scale.
struct Iq3XxsBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 98;
  static constexpr CodebookRules kRules{4, 32, 31, 0.25F, Extra::kEvenSigns, 56.5F, 5, 0.03F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq3_xxs_codebook().entries;
    const float unit = f16_at(block) * kRules.unit;
    for (size_t e = 0; e < 64; ++e) {
      const auto word = load<uint32_t>(&block[66 + 4 * (e / 8)]);
      const uint32_t signs = even_signs(word >> (7 * (e / 2 % 4)) & 127);
      decode_signed(entries[block[2 + e]], odd_multiple(unit, word >> 28), signs >> (4 * (e % 2)),
                    &out[4 * e]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq3_xxs_codebook(), block);
    bits.put_f16(0, runs.d());
    for (size_t e = 0; e < 64; ++e) bits.put(2 + e, 0, 8, runs.entry_code(e));
    for (size_t g = 0; g < 32; ++g) bits.put(66 + 4 * (g / 4), 7 * (g % 4), 7, runs.extra(g));
    for (size_t s = 0; s < 8; ++s) bits.put(66 + 4 * s, 28, 4, runs.scale_code(s));
  }
};

// f16 d; the entries' low bytes, then their high bits; a bit for each sign; a nibble for each
// scale.
struct Iq3SBlock {
  static constexpr size_t kWeights = 256;
  static constexpr size_t kBytes = 110;
  static constexpr CodebookRules kRules{4, 32, 31, 1, Extra::kSigns, 13, 4, 0.02F};

  static HWY_INLINE void decode(const uint8_t* block, float* out) {
    const auto& entries = iq3_s_codebook().entries;
    const float d = f16_at(block);
    for (size_t e = 0; e < 64; ++e) {
      const uint32_t code = block[2 + e] + 256 * field_at(block, 66, e, 1);
      decode_signed(entries[code], odd_multiple(d, field_at(block, 106, 4 * (e / 8), 4)),
                    field_at(block, 74, 4 * e, 4), &out[4 * e]);
    }
  }

  static HWY_NOINLINE void encode(const Block<256>& block, BlockBits<kBytes>& bits) {
    const CodebookRuns<kRules> runs(iq3_s_codebook(), block);
    bits.put_f16(0, runs.d());
    for (size_t e = 0; e < 64; ++e) {
      const Words code = runs.entry_code(e);
      bits.put(2 + e, 0, 8, code);
      bits.put(66, e, 1, hn::ShiftRight<8>(code));
    }
    for (size_t g = 0; g < 32; ++g) bits.put(74 + g, 0, 8, runs.extra(g));
    for (size_t s = 0; s < 8; ++s) bits.put(106, 4 * s, 4, runs.scale_code(s));
  }
};

void from_iq1_s(Bytes in, std::span<float> out) { decode_blocks<Iq1SBlock>(in, out); }
void to_iq1_s(const Rows& rows, MutableBytes out) { encode_compensating<Iq1SBlock>(rows, out); }
void from_iq1_m(Bytes in, std::span<float> out) { decode_blocks<Iq1MBlock>(in, out); }
void to_iq1_m(const Rows& rows, MutableBytes out) { encode_compensating<Iq1MBlock>(rows, out); }
void from_iq2_xxs(Bytes in, std::span<float> out) { decode_blocks<Iq2XxsBlock>(in, out); }
void to_iq2_xxs(const Rows& rows, MutableBytes out) { encode_compensating<Iq2XxsBlock>(rows, out); }
void from_iq2_xs(Bytes in, std::span<float> out) { decode_blocks<Iq2XsBlock>(in, out); }
void to_iq2_xs(const Rows& rows, MutableBytes out) { encode_compensating<Iq2XsBlock>(rows, out); }
void from_iq2_s(Bytes in, std::span<float> out) { decode_blocks<Iq2SBlock>(in, out); }
void to_iq2_s(const Rows& rows, MutableBytes out) { encode_compensating<Iq2SBlock>(rows, out); }
void from_iq3_xxs(Bytes in, std::span<float> out) { decode_blocks<Iq3XxsBlock>(in, out); }
void to_iq3_xxs(const Rows& rows, MutableBytes out) { encode_compensating<Iq3XxsBlock>(rows, out); }
void from_iq3_s(Bytes in, std::span<float> out) { decode_blocks<Iq3SBlock>(in, out); }
void to_iq3_s(const Rows& rows, MutableBytes out) { encode_compensating<Iq3SBlock>(rows, out); }

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "quant/dispatch.h"

namespace kconv {
KCONV_DISPATCH_CODEC(iq1_s)
KCONV_DISPATCH_CODEC(iq1_m)
KCONV_DISPATCH_CODEC(iq2_xxs)
KCONV_DISPATCH_CODEC(iq2_xs)
KCONV_DISPATCH_CODEC(iq2_s)
KCONV_DISPATCH_CODEC(iq3_xxs)
KCONV_DISPATCH_CODEC(iq3_s)
}  // namespace kconv
#endif
