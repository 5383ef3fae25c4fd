// The IQ1, IQ2 and IQ3 types, in the terms of block_layouts-inl.h. Included once per target.
#if defined(KCONV_CODEBOOK_LAYOUTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_CODEBOOK_LAYOUTS_INL_H
#undef KCONV_CODEBOOK_LAYOUTS_INL_H
#else
#define KCONV_CODEBOOK_LAYOUTS_INL_H
#endif

#include "quant/codebook.h"
#include "runtime/cpu/block_layouts-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

#if KCONV_HAS_BYTE_DOT

// A codebook with a word for each entry, so that one gather fetches it. Byte k has the number of
// weight k's level, and in its high nibble that of weight k + 4.
struct WordCodebook {
  template <size_t kWidth>
  WordCodebook(const Codebook<kWidth>& codebook, float factor, float zero) {
    for (size_t level = 0; level < codebook.kLevels; ++level) {
      levels[level] = static_cast<uint8_t>(codebook.levels[level] * factor + zero);
    }
    for (const auto& entry : codebook.entries) {
      uint32_t& word = entries.emplace_back();
      for (size_t k = 0; k < kWidth; ++k) {
        word |= static_cast<uint32_t>(std::ranges::find(codebook.levels, entry[k]) -
                                      codebook.levels.begin())
                << (8 * (k % 4) + 4 * (k / 4));
      }
    }
  }

  template <auto kCodebook, int kFactor = 1, int kZero = 0>
  static const WordCodebook* of() {
    static const WordCodebook codebook(kCodebook(), kFactor, kZero);
    return &codebook;
  }

  // Four of the entry's levels, from weight `first`.
  HWY_INLINE Words look_up(Words code, size_t first) const {
    const Words entry = hn::GatherIndex(kWords, entries.data(), hn::BitCast(kInts, code));
    return look_up_bytes(levels, shifted_down(entry, first) & each_byte(15));
  }

  std::array<uint8_t, 16> levels{};
  std::vector<uint32_t> entries;
};

HWY_INLINE Floats odd_multiple(Floats unit, Words code) {
  return unit * to_floats(code + code + splat_word(1));
}

// The eighth sign is whichever makes the number of negative weights even.
HWY_INLINE Words with_even_sign(Words seven) {
  Words parity = seven ^ hn::ShiftLeft<4>(seven);
  parity = parity ^ hn::ShiftLeft<2>(parity);
  return seven | ((parity ^ hn::ShiftLeft<1>(parity)) & splat_word(128));
}

// Levels are multiples of 8, moved up or down by one.
template <uint32_t kId, size_t kRunWeights>
struct ShiftedLayout : Layout<kId, kRunWeights, 18> {
  static HWY_INLINE CodeGrid grid_of(Floats d, Words scale) {
    return CodeGrid::around(odd_multiple(d * splat(0.125F), scale), 9);
  }
  HWY_INLINE Words shifted(Words code, size_t i, Words is_down) const {
    return codebook->look_up(code, i % 8) + ((is_down - splat_word(1)) & each_byte(2));
  }

  const WordCodebook* codebook = WordCodebook::of<iq1_codebook, 8, 8>();
};

struct Iq1SLayout : ShiftedLayout<id_of("IQ1_S"), 32> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    return grid_of(f16(0), field(34 + 2 * (i / 32), 12, 3));
  }
  HWY_INLINE Words codes(size_t i) const {
    const size_t run = 34 + 2 * (i / 32);
    return shifted(field(2 + i / 8, 0, 8) | hn::ShiftLeft<8>(field(run, 3 * (i / 8 % 4), 3)), i,
                   field(run, 15, 1));
  }
};

struct Iq1MLayout : ShiftedLayout<id_of("IQ1_M"), 16> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    const Words d = field(48, 12, 4) | hn::ShiftLeft<4>(field(50, 12, 4)) |
                    hn::ShiftLeft<8>(field(52, 12, 4)) | hn::ShiftLeft<12>(field(54, 12, 4));
    return grid_of(from_f16_bits(d), field(48 + 2 * (i / 64), 3 * (i / 16 % 4), 3));
  }
  HWY_INLINE Words codes(size_t i) const {
    return shifted(field(i / 8, 0, 8) | hn::ShiftLeft<8>(field(32, 4 * (i / 8), 3)), i,
                   field(32, 4 * (i / 8) + 3, 1));
  }
};

// Levels are magnitudes below 64, and signs are kept apart.
template <uint32_t kId, size_t kRunWeights, auto kCodebook>
struct SignedLayout : Layout<kId, kRunWeights, 127> {
  HWY_INLINE CodeGrid grid_of(float unit, Words scale) const {
    return CodeGrid::around(odd_multiple(this->f16(0) * splat(unit), scale), 64);
  }
  // `signs` are those of the eight weights around i.
  HWY_INLINE Words with_signs(Words code, size_t first, Words signs, size_t i) const {
    const Words sizes = codebook->look_up(code, first);
    return choose_bytes(signs, i % 8, each_byte(64) - sizes, each_byte(64) + sizes);
  }

  const WordCodebook* codebook = WordCodebook::of<kCodebook>();
};

struct Iq2XxsLayout : SignedLayout<id_of("IQ2_XXS"), 32, iq2_xxs_codebook> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    return grid_of(0.125F, field(6 + 8 * (i / 32), 28, 4));
  }
  HWY_INLINE Words codes(size_t i) const {
    const size_t run = 2 + 8 * (i / 32);
    return with_signs(field(run + i / 8 % 4, 0, 8), i % 8,
                      with_even_sign(field(run + 4, 7 * (i / 8 % 4), 7)), i);
  }
};

struct Iq2XsLayout : SignedLayout<id_of("IQ2_XS"), 16, iq2_xs_codebook> {
  HWY_INLINE CodeGrid grid(size_t i) const { return grid_of(0.125F, field(66, 4 * (i / 16), 4)); }
  HWY_INLINE Words codes(size_t i) const {
    return with_signs(field(2 + 2 * (i / 8), 0, 9), i % 8,
                      with_even_sign(field(2 + 2 * (i / 8), 9, 7)), i);
  }
};

struct Iq2SLayout : SignedLayout<id_of("IQ2_S"), 16, iq2_s_codebook> {
  HWY_INLINE CodeGrid grid(size_t i) const { return grid_of(0.125F, field(74, 4 * (i / 16), 4)); }
  HWY_INLINE Words codes(size_t i) const {
    return with_signs(field(2 + i / 8, 0, 8) | hn::ShiftLeft<8>(field(66, 2 * (i / 8), 2)), i % 8,
                      field(34 + i / 8, 0, 8), i);
  }
};

struct Iq3XxsLayout : SignedLayout<id_of("IQ3_XXS"), 32, iq3_xxs_codebook> {
  HWY_INLINE CodeGrid grid(size_t i) const {
    return grid_of(0.25F, field(66 + 4 * (i / 32), 28, 4));
  }
  HWY_INLINE Words codes(size_t i) const {
    return with_signs(field(2 + i / 4, 0, 8), 0,
                      with_even_sign(field(66 + 4 * (i / 32), 7 * (i / 8 % 4), 7)), i);
  }
};

struct Iq3SLayout : SignedLayout<id_of("IQ3_S"), 32, iq3_s_codebook> {
  HWY_INLINE CodeGrid grid(size_t i) const { return grid_of(1, field(106, 4 * (i / 32), 4)); }
  HWY_INLINE Words codes(size_t i) const {
    return with_signs(field(2 + i / 4, 0, 8) | hn::ShiftLeft<8>(field(66, i / 4, 1)), 0,
                      field(74 + i / 8, 0, 8), i);
  }
};

#endif

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
