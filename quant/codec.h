// The table of element and block types. Layouts are in docs/block-types.md.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "quant/byte_blocks.h"
#include "quant/bytes.h"
#include "quant/codebook_blocks.h"
#include "quant/floats.h"
#include "quant/fp4_blocks.h"
#include "quant/k_blocks.h"
#include "quant/rows.h"
#include "quant/simple_blocks.h"
#include "quant/small_floats.h"
#include "quant/table_blocks.h"
#include "quant/ternary_blocks.h"

namespace kconv {

// The most that an encoder of blocks can use of what is known about a matrix's inputs.
enum class Guidance : uint8_t { kNone, kImportance, kCovariance };

// Both functions take any whole number of blocks, start no threads, allocate only a codebook on its
// first use, and give the same result on every CPU. A type without them can only be sized and
// copied.
struct Codec {
  std::string_view name;
  uint32_t gguf_id;
  uint32_t block_weights;
  uint32_t block_bytes;
  void (*decode)(Bytes blocks, std::span<float> weights) = nullptr;
  void (*encoder)(const Rows& rows, MutableBytes blocks) = nullptr;
  // The largest magnitude that `encode` accepts.
  float limit = 0;
  // Raised whenever `encode` changes its output, so that no job is resumed across the change.
  uint32_t revision = 1;
  Guidance guidance = Guidance::kCovariance;

  // `importance` is as in Rows.
  void encode(std::span<const float> weights, MutableBytes blocks,
              std::span<const float> importance = {}) const {
    encoder({weights, importance}, blocks);
  }
  // The largest magnitude that the smallest F16 scale gives. 0 if the scales are not F16.
  constexpr float least_range() const {
    return limit < 0x1p100F ? limit / kLargestF16 * 0x1p-24F : 0;
  }
  // Whether importance can change what encode() writes.
  constexpr bool weighs_columns() const { return block_weights > 1 && guidance != Guidance::kNone; }
  // Whether its encoder takes a Compensation.
  constexpr bool compensates() const {
    return weighs_columns() && encoder != nullptr && guidance == Guidance::kCovariance;
  }
  constexpr uint64_t bytes_for(uint64_t weights) const {
    return weights / block_weights * block_bytes;
  }
  // F32, F16 and BF16. F8_E4M3 needs a scale beside it, and so counts as quantized.
  constexpr bool is_float() const { return block_weights == 1 && encoder != nullptr; }
  // Whether it has blocks that can be decoded.
  constexpr bool has_blocks() const { return block_weights > 1 && decode != nullptr; }
  constexpr bool operator==(const Codec& other) const { return gguf_id == other.gguf_id; }
};

inline constexpr std::array kCodecs{
    Codec{"F32", 0, 1, 4, decode_f32, unweighted<encode_f32>, 0x1.FFFFFEp127F},
    Codec{"F16", 1, 1, 2, decode_f16, unweighted<encode_f16>, 0x1.FFDFFEp15F},
    Codec{"BF16", 30, 1, 2, decode_bf16, unweighted<encode_bf16>, 0x1.FEFFFEp127F},
    Codec{"Q4_0", 2, 32, 18, decode_q4_0, encode_q4_0, kLargestF16 * 7, 2},
    Codec{"Q4_1", 3, 32, 20, decode_q4_1, encode_q4_1, kLargestF16, 2},
    Codec{"Q5_0", 6, 32, 22, decode_q5_0, encode_q5_0, kLargestF16 * 15, 2},
    Codec{"Q5_1", 7, 32, 24, decode_q5_1, encode_q5_1, kLargestF16, 2},
    Codec{"Q8_0", 8, 32, 34, decode_q8_0, encode_q8_0, kLargestF16 * 127, 1, Guidance::kNone},
    Codec{"Q2_K", 10, 256, 84, decode_q2_k, encode_q2_k, kLargestF16 * 15},
    Codec{"Q3_K", 11, 256, 110, decode_q3_k, encode_q3_k, kLargestF16 * 31 * 3},
    Codec{"Q4_K", 12, 256, 144, decode_q4_k, encode_q4_k, kLargestF16 * 63, 2},
    Codec{"Q5_K", 13, 256, 176, decode_q5_k, encode_q5_k, kLargestF16 * 63, 2},
    Codec{"Q6_K", 14, 256, 210, decode_q6_k, encode_q6_k, kLargestF16 * 127 * 31, 2},
    Codec{"IQ1_S", 19, 256, 50, decode_iq1_s, encode_iq1_s, kLargestF16 * 15},
    Codec{"IQ1_M", 29, 256, 56, decode_iq1_m, encode_iq1_m, kLargestF16 * 15},
    Codec{"IQ2_XXS", 16, 256, 66, decode_iq2_xxs, encode_iq2_xxs, kLargestF16 * 31 * 5},
    Codec{"IQ2_XS", 17, 256, 74, decode_iq2_xs, encode_iq2_xs, kLargestF16 * 31 * 5},
    Codec{"IQ2_S", 22, 256, 82, decode_iq2_s, encode_iq2_s, kLargestF16 * 31 * 5},
    Codec{"IQ3_XXS", 18, 256, 98, decode_iq3_xxs, encode_iq3_xxs, kLargestF16 * 31 * 15},
    Codec{"IQ3_S", 21, 256, 110, decode_iq3_s, encode_iq3_s, kLargestF16 * 31 * 15},
    Codec{"IQ4_NL", 20, 32, 18, decode_iq4_nl, encode_iq4_nl, kLargestF16 * 113},
    Codec{"IQ4_XS", 23, 256, 136, decode_iq4_xs, encode_iq4_xs, kLargestF16 * 31 * 113},
    Codec{"TQ1_0", 34, 256, 54, decode_tq1_0, encode_tq1_0, kLargestF16, 1, Guidance::kImportance},
    Codec{"TQ2_0", 35, 256, 66, decode_tq2_0, encode_tq2_0, kLargestF16, 1, Guidance::kImportance},
    Codec{"MXFP4", 39, 32, 17, decode_mxfp4, encode_mxfp4, 0x1.FFFFFEp127F, 1,
          Guidance::kImportance},
    Codec{"Q8_1", 9, 32, 36, decode_q8_1},
    Codec{"NVFP4", 40, 64, 36, decode_nvfp4},
    Codec{"Q1_0", 41, 128, 18, decode_q1_0},
    Codec{"Q2_0", 42, 64, 18, decode_q2_0},
    Codec{"F8_E4M3", 43, 1, 1, decode_f8_e4m3},
    Codec{"Q8_K", 15, 256, 292},
    Codec{"I8", 24, 1, 1},
    Codec{"I16", 25, 1, 2},
    Codec{"I32", 26, 1, 4},
    Codec{"I64", 27, 1, 8},
    Codec{"F64", 28, 1, 8},
};

constexpr const Codec* find_codec(uint32_t gguf_id) {
  for (const Codec& codec : kCodecs) {
    if (codec.gguf_id == gguf_id) return &codec;
  }
  return nullptr;
}

// For names in source code: a misspelling does not compile.
consteval const Codec& codec_named(std::string_view name) {
  size_t row = 0;
  while (kCodecs.at(row).name != name) ++row;
  return kCodecs.at(row);
}

inline constexpr const Codec& kF32 = codec_named("F32");
inline constexpr const Codec& kF16 = codec_named("F16");
inline constexpr const Codec& kBF16 = codec_named("BF16");
inline constexpr const Codec& kF8_E4M3 = codec_named("F8_E4M3");
inline constexpr const Codec& kQ4_0 = codec_named("Q4_0");
inline constexpr const Codec& kQ4_1 = codec_named("Q4_1");
inline constexpr const Codec& kQ5_0 = codec_named("Q5_0");
inline constexpr const Codec& kQ5_1 = codec_named("Q5_1");
inline constexpr const Codec& kQ8_0 = codec_named("Q8_0");
inline constexpr const Codec& kQ2_K = codec_named("Q2_K");
inline constexpr const Codec& kQ3_K = codec_named("Q3_K");
inline constexpr const Codec& kQ4_K = codec_named("Q4_K");
inline constexpr const Codec& kQ5_K = codec_named("Q5_K");
inline constexpr const Codec& kQ6_K = codec_named("Q6_K");
inline constexpr const Codec& kIQ1_S = codec_named("IQ1_S");
inline constexpr const Codec& kIQ1_M = codec_named("IQ1_M");
inline constexpr const Codec& kIQ2_XXS = codec_named("IQ2_XXS");
inline constexpr const Codec& kIQ2_XS = codec_named("IQ2_XS");
inline constexpr const Codec& kIQ2_S = codec_named("IQ2_S");
inline constexpr const Codec& kIQ3_XXS = codec_named("IQ3_XXS");
inline constexpr const Codec& kIQ3_S = codec_named("IQ3_S");
inline constexpr const Codec& kIQ4_NL = codec_named("IQ4_NL");
inline constexpr const Codec& kIQ4_XS = codec_named("IQ4_XS");
inline constexpr const Codec& kTQ1_0 = codec_named("TQ1_0");
inline constexpr const Codec& kTQ2_0 = codec_named("TQ2_0");
inline constexpr const Codec& kMXFP4 = codec_named("MXFP4");
inline constexpr const Codec& kNVFP4 = codec_named("NVFP4");
inline constexpr const Codec& kQ1_0 = codec_named("Q1_0");
inline constexpr const Codec& kQ2_0 = codec_named("Q2_0");
// Q8_0 as a spine has it. Its revisions count from 101, to tell its pieces from the others'.
inline constexpr Codec kSpineQ8_0{
    "Q8_0", 8, 32, 34, decode_q8_0, encode_q8_0_even, kQ8_0.limit, 101, Guidance::kNone};
// Bytes that are copied without being interpreted.
inline constexpr const Codec& kRawBytes = codec_named("I8");

}  // namespace kconv
