// Single values of the narrow float formats. Narrowing rounds to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "quant/bytes.h"

namespace kconv {

inline constexpr float kLargestF16 = 65504.0F;

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// `value` must not be NaN.
inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float from_f16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  uint32_t magnitude = (rest << 13) + ((127 - 15) << 23);
  if (rest < 0x0400) magnitude = std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  if (rest >= 0x7C00) magnitude = (rest << 13) | 0x7F800000;
  return std::bit_cast<float>(sign | magnitude);
}

inline float f16_at(const uint8_t* bytes) { return from_f16(load<uint16_t>(bytes)); }

// `value` must not be NaN. Magnitudes from 65520 up become infinite.
inline uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t rest = bits & 0x7FFFFFFF;
  if (rest < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Floats next to 0.5 are 2^-24 apart, as F16 subnormals are, so the addition does the rounding.
    const auto sum = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5F);
    return static_cast<uint16_t>(sign | (sum - std::bit_cast<uint32_t>(0.5F)));
  }
  const uint32_t rounded = (rest - ((127 - 15) << 23) + 0xFFF + ((rest >> 13) & 1)) >> 13;
  return static_cast<uint16_t>(sign | std::min(rounded, 0x7C00U));
}

// E8M0, the scale of the OCP microscaling formats: 2^(byte - 127), with 255 for NaN.
inline float from_e8m0(uint8_t byte) {
  if (byte == 255) return std::numeric_limits<float>::quiet_NaN();
  return byte == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{byte} << 23);
}

}  // namespace kconv
