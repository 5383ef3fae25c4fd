// Every block type as integer codes on a grid. codes(i) has a byte for each of weights i to i + 3,
// and grid(i) holds for the kRun weights from i. The layouts are in docs/block-types.md.
//
// A lane is a row on the CPU, and a thread on a GPU. Each includes this file in a namespace of its
// own, after runtime/layouts/tables.h and its own meanings of these:
//
//   KCONV_LANES                              marks a function
//   Words, Floats                            32 bits in each lane, with the usual operators
//   splat, splat_word, to_floats             make them
//   shifted_down, shifted_up, larger         work on each lane
//   from_f32_bits, from_f16_bits             the latter of a word's low half
//   signed_byte(words, k)                    byte k, as Floats
//   unless_equal(words, number, floats)      0 where the words are that number
//   add_bytes(a, b)                          wraps in each byte
//   bytes_above(words, limit)                1 in each byte that is above it, and otherwise 0
//   look_up_nibbles(table, words, bit)       the entry for each byte's nibble at `bit`, 0 or 4
//   choose_bytes(bits, bit, yes, no)         byte k is that of `yes` if bit `bit + k` is set
//   gather(words, indices)
//   BlockWords<kIsAligned>::word(byte)       four bytes of each lane's block

// A weight is scale * code + offset.
struct CodeGrid {
  static KCONV_LANES CodeGrid around(Floats scale, float zero) {
    return {scale, scale * splat(-zero)};
  }

  Floats scale, offset;
};

KCONV_LANES Words each_byte(uint32_t value) { return splat_word(value * 0x01010101); }

template <bool kIsAligned>
struct LaneBlock : BlockWords<kIsAligned> {
  // `count` bits from bit `bit`, counted from the start of `byte`.
  KCONV_LANES Words field(unsigned byte, unsigned bit, unsigned count) const {
    const unsigned at = 8 * byte + bit;
    const unsigned first = at % 32 + count <= 32 ? at / 32 * 4 : at / 8;
    return shifted_down(this->word(first), at - 8 * first) & splat_word((1U << count) - 1);
  }
  KCONV_LANES Floats number(unsigned byte, unsigned bit, unsigned count) const {
    return to_floats(field(byte, bit, count));
  }
  KCONV_LANES Floats f16(unsigned byte) const { return from_f16_bits(this->word(byte)); }
  // From each of four bytes, `count` bits from `bit`, moved to bit `to`.
  KCONV_LANES Words fields(unsigned byte, unsigned bit, unsigned count, unsigned to = 0) const {
    const Words moved = bit >= to ? shifted_down(this->word(byte), bit - to)
                                  : shifted_up(this->word(byte), to - bit);
    return moved & each_byte(((1U << count) - 1) << to);
  }
  // Of 32 weights in 16 bytes, where byte j holds weights j and j + 16.
  KCONV_LANES Words nibbles(unsigned byte, unsigned i) const {
    return fields(byte + i % 16, 4 * (i / 16 % 2), 4);
  }
  // Of 256 weights in 64 bytes.
  KCONV_LANES Words pairs(unsigned byte, unsigned i, unsigned to = 0) const {
    return fields(byte + 32 * (i / 128) + i % 32, 2 * (i / 32 % 4), 2, to);
  }

  // Of 32 weights in 16 bytes, as nibbles(), but through a table.
  KCONV_LANES Words table_nibbles(ByteTable table, unsigned byte, unsigned i) const {
    return look_up_nibbles(table, this->word(byte + i % 16), 4 * (i / 16 % 2));
  }

  const WordCodebook* codebook;  // word_codebook() of the type, in the memory that the lanes read
};

template <uint32_t kId, unsigned kRunWeights, uint32_t kLargest>
struct Layout : LaneBlock<find_codec(kId)->block_bytes % 4 == 0> {
  static constexpr uint32_t kTypeId = kId;
  static constexpr unsigned kWeights = find_codec(kId)->block_weights;
  static constexpr unsigned kBlockBytes = find_codec(kId)->block_bytes;
  static constexpr unsigned kRun = kRunWeights;
  static constexpr uint32_t kLargestCode = kLargest;
};

template <uint32_t kId, unsigned kBits, bool kAffine>
struct NibbleLayout : Layout<kId, 32, (1U << kBits) - 1> {
  static constexpr unsigned kFifthBitsAt = kAffine ? 4 : 2;

  KCONV_LANES CodeGrid grid(unsigned /*i*/) const {
    return kAffine ? CodeGrid{this->f16(0), this->f16(2)}
                   : CodeGrid::around(this->f16(0), 1U << (kBits - 1));
  }
  KCONV_LANES Words codes(unsigned i) const {
    if constexpr (kBits == 4) return this->nibbles(kFifthBitsAt, i);
    const Words low = this->nibbles(kFifthBitsAt + 4, i);
    return choose_bytes(this->word(kFifthBitsAt), i, add_bytes(low, each_byte(16)), low);
  }
};

template <uint32_t kId>
struct ByteLayout : Layout<kId, 32, 255> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return CodeGrid::around(this->f16(0), 128); }
  KCONV_LANES Words codes(unsigned i) const {
    return this->word(ByteLayout::kBlockBytes - 32 + i) ^ each_byte(128);
  }
};

struct Q2KLayout : Layout<id_of("Q2_K"), 16, 3> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return {f16(80) * number(i / 16, 0, 4), splat(-1) * f16(82) * number(i / 16, 4, 4)};
  }
  KCONV_LANES Words codes(unsigned i) const { return pairs(16, i); }
};

// The byte of a word that has one for each of four runs.
KCONV_LANES Floats byte_number(Words bytes, unsigned run) {
  return to_floats(shifted_down(bytes, 8 * (run % 4)) & splat_word(255));
}

struct Q3KLayout : Layout<id_of("Q3_K"), 16, 7> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    const unsigned four = i / 64;
    const Words scales =
        fields(96 + 4 * (four % 2), 4 * (four / 2), 4) | fields(104, 2 * four, 2, 4);
    return CodeGrid::around(f16(108) * (byte_number(scales, i / 16) - splat(32)), 4);
  }
  KCONV_LANES Words codes(unsigned i) const { return pairs(32, i) | fields(i % 32, i / 32, 1, 2); }
};

template <uint32_t kId, unsigned kBits>
struct AffineKLayout : Layout<kId, 32, (1U << kBits) - 1> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    const Words scales =
        i < 128 ? this->fields(4, 0, 6) : this->fields(12, 0, 4) | this->fields(4, 6, 2, 4);
    const Words minimums =
        i < 128 ? this->fields(8, 0, 6) : this->fields(12, 4, 4) | this->fields(8, 6, 2, 4);
    return {this->f16(0) * byte_number(scales, i / 32),
            splat(-1) * this->f16(2) * byte_number(minimums, i / 32)};
  }
  KCONV_LANES Words codes(unsigned i) const {
    const Words low =
        this->fields((kBits == 5 ? 48 : 16) + 32 * (i / 64) + i % 32, 4 * (i / 32 % 2), 4);
    return kBits == 5 ? low | this->fields(16 + i % 32, i / 32, 1, 4) : low;
  }
};

struct Q6KLayout : Layout<id_of("Q6_K"), 16, 63> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return CodeGrid::around(f16(208) * signed_byte(word(192 + 4 * (i / 64)), i / 16 % 4), 32);
  }
  KCONV_LANES Words codes(unsigned i) const {
    return fields(64 * (i / 128) + i % 64, 4 * (i / 64 % 2), 4) | pairs(128, i, 4);
  }
};

struct Iq4NlLayout : Layout<id_of("IQ4_NL"), 32, 255> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return CodeGrid::around(f16(0), 128); }
  KCONV_LANES Words codes(unsigned i) const { return table_nibbles(iq4_codes(), 2, i); }
};

struct Iq4XsLayout : Layout<id_of("IQ4_XS"), 32, 255> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    const Words scale = field(4, 4 * (i / 32), 4) | shifted_up(field(2, 2 * (i / 32), 2), 4);
    return CodeGrid::around(f16(0) * (to_floats(scale) - splat(32)), 128);
  }
  KCONV_LANES Words codes(unsigned i) const {
    return table_nibbles(iq4_codes(), 8 + 16 * (i / 32), i);
  }
};

KCONV_LANES CodeGrid e8m0_grid(Words exponent) {
  const Words scale = larger(shifted_up(exponent, 23), splat_word(1U << 22));
  return CodeGrid::around(from_f32_bits(scale) * splat(0.5F), 12);
}

struct Mxfp4Layout : Layout<id_of("MXFP4"), 32, 24> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return e8m0_grid(field(0, 0, 8)); }
  KCONV_LANES Words codes(unsigned i) const { return table_nibbles(fp4_codes(), 1, i); }
};

struct Nvfp4Layout : Layout<id_of("NVFP4"), 16, 24> {
  // E4M3 is the top of an F16 that is 256 times too small. The byte for NaN reads as 0.
  KCONV_LANES CodeGrid grid(unsigned i) const {
    const Floats scale = from_f16_bits(shifted_up(field(i / 16, 0, 7), 7)) * splat(128);
    return CodeGrid::around(unless_equal(field(i / 16, 0, 8), 127, scale), 12);
  }
  KCONV_LANES Words codes(unsigned i) const {
    return look_up_nibbles(fp4_codes(), word(4 + 8 * (i / 16) + i % 8), 4 * (i / 8 % 2));
  }
};

KCONV_LANES Words tripled(Words bytes) { return add_bytes(add_bytes(bytes, bytes), bytes); }

struct Tq1Layout : Layout<id_of("TQ1_0"), 32, 2> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return CodeGrid::around(f16(52), 1); }
  KCONV_LANES Words codes(unsigned i) const {
    const unsigned first = i < 160 ? 0 : (i < 240 ? 32 : 48);
    const unsigned bytes = i < 160 ? 32 : (i < 240 ? 16 : 4);
    const unsigned digit = (i - 5 * first) / bytes;
    const Words stored = word(first + i % bytes);
    const Words nine_fold = digit >= 2 ? tripled(tripled(stored)) : stored;
    const Words fraction = digit == 4 ? tripled(tripled(nine_fold))
                                      : (digit % 2 == 1 ? tripled(nine_fold) : nine_fold);
    return bytes_above(fraction, 85) + bytes_above(fraction, 170);
  }
};

struct Tq2Layout : Layout<id_of("TQ2_0"), 32, 3> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return CodeGrid::around(f16(64), 1); }
  KCONV_LANES Words codes(unsigned i) const { return pairs(0, i); }
};

struct Q1Layout : Layout<id_of("Q1_0"), 32, 2> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return CodeGrid::around(f16(0), 1); }
  KCONV_LANES Words codes(unsigned i) const {
    return choose_bytes(word(2 + 4 * (i / 32)), i % 32, each_byte(2), each_byte(0));
  }
};

struct Q2Layout : Layout<id_of("Q2_0"), 32, 3> {
  KCONV_LANES CodeGrid grid(unsigned /*i*/) const { return CodeGrid::around(f16(0), 1); }
  KCONV_LANES Words codes(unsigned i) const {
    const Words byte = field(2 + i / 4, 0, 8);
    const Words halves = byte | shifted_up(byte, 12);
    return (halves | shifted_up(halves, 6)) & each_byte(3);
  }
};

// Four of a codebook entry's levels, from weight `first`.
KCONV_LANES Words look_up(const WordCodebook* codebook, Words code, unsigned first) {
  return look_up_nibbles(codebook->levels, gather(codebook->entries.data(), code), first);
}

KCONV_LANES Floats odd_multiple(Floats unit, Words code) {
  return unit * to_floats(code + code + splat_word(1));
}

// The eighth sign is whichever makes the number of negative weights even.
KCONV_LANES Words with_even_sign(Words seven) {
  Words parity = seven ^ shifted_up(seven, 4);
  parity = parity ^ shifted_up(parity, 2);
  return seven | ((parity ^ shifted_up(parity, 1)) & splat_word(128));
}

// Levels are multiples of 8, moved up or down by one.
template <uint32_t kId, unsigned kRunWeights>
struct ShiftedLayout : Layout<kId, kRunWeights, 18> {
  static KCONV_LANES CodeGrid grid_of(Floats d, Words scale) {
    return CodeGrid::around(odd_multiple(d * splat(0.125F), scale), 9);
  }
  KCONV_LANES Words shifted(Words code, unsigned i, Words is_down) const {
    return look_up(this->codebook, code, i % 8) + ((is_down - splat_word(1)) & each_byte(2));
  }
};

struct Iq1SLayout : ShiftedLayout<id_of("IQ1_S"), 32> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return grid_of(f16(0), field(34 + 2 * (i / 32), 12, 3));
  }
  KCONV_LANES Words codes(unsigned i) const {
    const unsigned run = 34 + 2 * (i / 32);
    return shifted(field(2 + i / 8, 0, 8) | shifted_up(field(run, 3 * (i / 8 % 4), 3), 8), i,
                   field(run, 15, 1));
  }
};

struct Iq1MLayout : ShiftedLayout<id_of("IQ1_M"), 16> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    const Words d = field(48, 12, 4) | shifted_up(field(50, 12, 4), 4) |
                    shifted_up(field(52, 12, 4), 8) | shifted_up(field(54, 12, 4), 12);
    return grid_of(from_f16_bits(d), field(48 + 2 * (i / 64), 3 * (i / 16 % 4), 3));
  }
  KCONV_LANES Words codes(unsigned i) const {
    return shifted(field(i / 8, 0, 8) | shifted_up(field(32, 4 * (i / 8), 3), 8), i,
                   field(32, 4 * (i / 8) + 3, 1));
  }
};

// Levels are magnitudes below 64, and signs are kept apart.
template <uint32_t kId, unsigned kRunWeights>
struct SignedLayout : Layout<kId, kRunWeights, 127> {
  KCONV_LANES CodeGrid grid_of(float unit, Words scale) const {
    return CodeGrid::around(odd_multiple(this->f16(0) * splat(unit), scale), 64);
  }
  // `signs` are those of the eight weights around i.
  KCONV_LANES Words with_signs(Words code, unsigned first, Words signs, unsigned i) const {
    const Words sizes = look_up(this->codebook, code, first);
    return choose_bytes(signs, i % 8, each_byte(64) - sizes, each_byte(64) + sizes);
  }
};

struct Iq2XxsLayout : SignedLayout<id_of("IQ2_XXS"), 32> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return grid_of(0.125F, field(6 + 8 * (i / 32), 28, 4));
  }
  KCONV_LANES Words codes(unsigned i) const {
    const unsigned run = 2 + 8 * (i / 32);
    return with_signs(field(run + i / 8 % 4, 0, 8), i % 8,
                      with_even_sign(field(run + 4, 7 * (i / 8 % 4), 7)), i);
  }
};

struct Iq2XsLayout : SignedLayout<id_of("IQ2_XS"), 16> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return grid_of(0.125F, field(66, 4 * (i / 16), 4));
  }
  KCONV_LANES Words codes(unsigned i) const {
    return with_signs(field(2 + 2 * (i / 8), 0, 9), i % 8,
                      with_even_sign(field(2 + 2 * (i / 8), 9, 7)), i);
  }
};

struct Iq2SLayout : SignedLayout<id_of("IQ2_S"), 16> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return grid_of(0.125F, field(74, 4 * (i / 16), 4));
  }
  KCONV_LANES Words codes(unsigned i) const {
    return with_signs(field(2 + i / 8, 0, 8) | shifted_up(field(66, 2 * (i / 8), 2), 8), i % 8,
                      field(34 + i / 8, 0, 8), i);
  }
};

struct Iq3XxsLayout : SignedLayout<id_of("IQ3_XXS"), 32> {
  KCONV_LANES CodeGrid grid(unsigned i) const {
    return grid_of(0.25F, field(66 + 4 * (i / 32), 28, 4));
  }
  KCONV_LANES Words codes(unsigned i) const {
    return with_signs(field(2 + i / 4, 0, 8), 0,
                      with_even_sign(field(66 + 4 * (i / 32), 7 * (i / 8 % 4), 7)), i);
  }
};

struct Iq3SLayout : SignedLayout<id_of("IQ3_S"), 32> {
  KCONV_LANES CodeGrid grid(unsigned i) const { return grid_of(1, field(106, 4 * (i / 32), 4)); }
  KCONV_LANES Words codes(unsigned i) const {
    return with_signs(field(2 + i / 4, 0, 8) | shifted_up(field(66, i / 4, 1), 8), 0,
                      field(74 + i / 8, 0, 8), i);
  }
};

using BlockLayouts =
    std::tuple<NibbleLayout<id_of("Q4_0"), 4, false>, NibbleLayout<id_of("Q4_1"), 4, true>,
               NibbleLayout<id_of("Q5_0"), 5, false>, NibbleLayout<id_of("Q5_1"), 5, true>,
               ByteLayout<id_of("Q8_0")>, ByteLayout<id_of("Q8_1")>, Q2KLayout, Q3KLayout,
               AffineKLayout<id_of("Q4_K"), 4>, AffineKLayout<id_of("Q5_K"), 5>, Q6KLayout,
               Iq1SLayout, Iq1MLayout, Iq2XxsLayout, Iq2XsLayout, Iq2SLayout, Iq3XxsLayout,
               Iq3SLayout, Iq4NlLayout, Iq4XsLayout, Tq1Layout, Tq2Layout, Q1Layout, Q2Layout,
               Mxfp4Layout, Nvfp4Layout>;
