// Four-bit weights as checkpoints keep them: a plane of codes, two to a byte with the even weight
// in the low nibble, and a separate plane of scales. Everything here works on runs of 32 weights.
#pragma once

#include <span>

#include "quant/bytes.h"

namespace kconv {

inline constexpr uint64_t kRunWeights = 32;
inline constexpr uint64_t kRunCodeBytes = 16;

enum class NibbleKind : uint8_t {
  kInt4,  // the code minus 8
  kE2M1,  // sign, two exponent bits, one mantissa bit
};

// None of the exponents may be 255, which is NaN.
void decode_e8m0(Bytes exponents, std::span<float> out);

// Each writes value * scale, with one scale per run.
void unpack_to_f32(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out);
void unpack_to_bf16(NibbleKind kind, Bytes codes, std::span<const float> scales, MutableBytes out);

// Writes one GGUF block per run: its `scale_bytes` bytes of `scales`, unchanged, then its codes
// with weights j and j + 16 in byte j. Two-byte scales give Q4_0 and one-byte scales MXFP4.
void repack_to_blocks(Bytes codes, Bytes scales, size_t scale_bytes, MutableBytes out);

}  // namespace kconv
