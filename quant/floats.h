// Runs of F32, F16, BF16 and F8_E4M3 values.
#pragma once

#include <optional>
#include <span>

#include "quant/bytes.h"

namespace kconv {

struct Codec;

void decode_f32(Bytes in, std::span<float> out);
void decode_f16(Bytes in, std::span<float> out);
void decode_bf16(Bytes in, std::span<float> out);
void decode_f8_e4m3(Bytes in, std::span<float> out);
void encode_f32(std::span<const float> in, MutableBytes out);
void encode_f16(std::span<const float> in, MutableBytes out);
void encode_bf16(std::span<const float> in, MutableBytes out);

// The index of the first NaN or infinity among `values`, which are of the float type `codec`.
std::optional<size_t> find_non_finite(const Codec& codec, Bytes values);

// The index of the first value that is NaN or larger in magnitude than `limit`.
std::optional<size_t> find_beyond(std::span<const float> values, float limit);

}  // namespace kconv
