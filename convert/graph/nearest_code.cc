#include "convert/graph/nearest_code.h"

#include <algorithm>
#include <cmath>

namespace kconv {
namespace {

struct SmallFloat {
  int mantissa_bits;
  int least_exponent;
  float largest;
  int sign_bit;
};

uint8_t nearest_small_float(const SmallFloat& type, float value) {
  const float size = std::min(std::abs(value), type.largest);
  const int exponent = std::max(std::ilogb(size), type.least_exponent);
  const auto steps = static_cast<int>(std::rint(std::ldexp(size, type.mantissa_bits - exponent)));
  const int code = ((exponent - type.least_exponent) << type.mantissa_bits) + steps;
  return static_cast<uint8_t>(std::signbit(value) ? code | type.sign_bit : code);
}

}  // namespace

uint8_t nearest_code(CodeKind kind, unsigned bits, float value) {
  if (kind == CodeKind::kE4M3) return nearest_small_float({3, -6, 448, 128}, value);
  if (kind != CodeKind::kSigned) return nearest_small_float({1, 0, 6, 8}, value);
  const auto half = static_cast<float>(1U << (bits - 1));
  return static_cast<uint8_t>(static_cast<int>(std::rint(std::clamp(value, -half, half - 1))));
}

}  // namespace kconv
