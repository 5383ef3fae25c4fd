// The steps by which every source encoding is read: unpack fields to one code a byte, and then
// either scale the codes or repack them as blocks. Each works on part of one row.
#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

enum class CodeKind : uint8_t {
  kUnsigned,
  kSigned,  // two's complement
  kE4M3,
  kE2M1,
  kE2M1WithOneZero,  // code 8 is +0
};

// Takes fields of 1 to 8 bits from a row of 32-bit words, low bits first, from field `first` on,
// which is a multiple of 8. Unless they straddle words, each word ends with its spare bits.
void unpack_along(Bytes words, unsigned bits, bool straddles, size_t first, MutableBytes codes);

// Where a field is within a word, and within the word below it if it does not end there.
struct FieldPlace {
  unsigned word_bytes;  // 1 or 4
  unsigned shift;
  unsigned bits;
  uint32_t addend = 0;  // goes to the word first
};

// Takes the same field from each word of a row. `below` is the next row, or empty if not needed.
void unpack_across(Bytes words, Bytes below, const FieldPlace& place, MutableBytes codes);

// A scale and a zero point for each group of a row.
struct Scaling {
  std::span<const float> scales;
  std::span<const float> zeros;
  size_t group_weights;
  size_t first_column = 0;  // of the codes
};

// Writes (value - zero) * scale. Groups and the first column are multiples of 16, or groups are 1.
void scale_codes(CodeKind kind, Bytes codes, const Scaling& scaling, std::span<float> out);
// The values of E4M3 or signed bytes as they are.
void widen_codes(CodeKind kind, Bytes codes, std::span<float> out);

// Writes Q4_0, Q5_0 or Q8_0 blocks, going by `bits`. Groups, the first column and the count of
// codes are multiples of 32, and scales are within F16's range. False if a code less its zero point
// does not fit.
bool repack_codes(CodeKind kind, Bytes codes, const Scaling& scaling, unsigned bits,
                  MutableBytes blocks);
// The same for Q2_0, in multiples of 64. It holds -1 to 2, so codes of -2 to 1 and their scales are
// negated.
bool repack_q2_0(CodeKind kind, Bytes codes, const Scaling& scaling, MutableBytes blocks);
// Writes NVFP4 blocks from E2M1 codes and a positive E4M3 scale for each 16.
void repack_nvfp4(Bytes codes, Bytes scales, MutableBytes blocks);
// The same for MXFP4, with an E8M0 scale for each 32.
void repack_mxfp4(Bytes codes, Bytes scales, MutableBytes blocks);

// Of a list of 32-bit group numbers, one for each column.
struct GroupSurvey {
  int32_t lowest;
  int32_t highest;
  bool is_in_order;  // each is its column / `group_weights`
};

GroupSurvey survey_groups(Bytes numbers, size_t group_weights);
// Gives each column its group's scale in the first half of `out`, and its zero point in the second.
// Both tables have room for a multiple of 16 entries, and `scales` is spoilt.
void spread_by_group(std::span<float> scales, std::span<const float> zeros, Bytes numbers,
                     std::span<float> out);

}  // namespace kconv
