#include "convert/graph/coded_types.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "convert/graph/nearest_code.h"
#include "convert/graph/scratch.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

bool has_fp4_blocks(const Coding& c, uint64_t group, const Codec& type) {
  return (c.kind == CodeKind::kE2M1 || c.kind == CodeKind::kE2M1WithOneZero) && c.block_rows == 1 &&
         c.block_columns == group && c.shape.back() % type.block_weights == 0;
}

}  // namespace

bool holds_exponents(const StoredTensor& scales) {
  return scales.dtype->name == "U8" || scales.dtype->name == "F8_E8M0";
}

bool is_unrounded(const Coding& coding) { return coding.codes.words->dtype->codec != nullptr; }

// Floats that have yet to be packed have their scales as floats too. A repack checks those.
bool suits_nvfp4(const Coding& c) {
  return has_fp4_blocks(c, 16, kNVFP4) &&
         (c.scales->dtype->name == "F8_E4M3" || (is_unrounded(c) && c.factor != nullptr));
}

bool suits_f8(const Coding& c) {
  const uint64_t scales = element_count(c.scales->shape);
  return c.kind == CodeKind::kE4M3 && (c.codes.words->shape == c.shape || c.moved_codes) &&
         c.codes.order == Fields::Order::kAlongRows &&
         (scales == 1 || (c.shape.size() == 3 && scales == c.shape[0])) &&
         c.scales->dtype->codec != nullptr && c.zeros.words == nullptr && c.factor == nullptr;
}

bool suits_q2_0(const Coding& c) {
  return (c.integer_bits() == 1 ? c.has_smaller_repacks
                                : c.is_symmetric && c.integer_bits() == 2) &&
         c.shape.back() % kQ2_0.block_weights == 0 &&
         (c.block_columns >= c.shape.back() || c.block_columns % kQ2_0.block_weights == 0);
}

const Codec* affine_type(const Coding& c) {
  if (!c.has_smaller_repacks || (c.kind != CodeKind::kSigned && c.value_bits != 0)) return nullptr;
  const unsigned bits = c.integer_bits();
  const Codec& exact = exact_type(c);
  if (exact != kQ4_0 && exact != kQ5_0 && exact != kQ8_0) return nullptr;
  if (bits <= 4) return &kQ4_1;
  return bits == 5 ? &kQ5_1 : nullptr;
}

// A code less its zero point needs one bit more than either.
const Codec& exact_type(const Coding& c) {
  if (c.is_factor_apart) return c.kind == CodeKind::kE4M3 ? kF8_E4M3 : kNVFP4;
  if (c.factor != nullptr) return kF32;
  if (suits_nvfp4(c)) return kNVFP4;
  if (is_unrounded(c) && has_fp4_blocks(c, 32, kMXFP4)) return kMXFP4;
  if (c.kind != CodeKind::kUnsigned && c.kind != CodeKind::kSigned) {
    return holds_exponents(*c.scales) ? kBF16 : kF32;
  }
  const bool has_one_group = c.block_columns >= c.shape.back();
  const unsigned bits = c.integer_bits() + (c.is_symmetric ? 0 : 1);
  if (bits > 8 || c.shape.back() % 32 != 0 ||
      (!has_one_group && (c.is_reordered || c.block_columns % 32 != 0))) {
    return kF32;
  }
  if (bits <= 4) return kQ4_0;
  return bits == 5 ? kQ5_0 : kQ8_0;
}

bool pack_fp4(Bytes codes, const Scaling& scaling, const Codec& codec, MutableBytes out) {
  const std::span<const float> scales = scaling.scales.subspan(
      scaling.first_column / scaling.group_weights, codes.size() / scaling.group_weights);
  const Scratch space(scales.size());
  const Scratch widened(scales.size());
  const MutableBytes narrowed = space.bytes().first(scales.size());
  if (codec == kNVFP4) {
    std::ranges::transform(scales, narrowed.begin(), [](float scale) {
      return nearest_code(CodeKind::kE4M3, 8, std::abs(scale));
    });
    widen_codes(CodeKind::kE4M3, narrowed, widened.floats());
    repack_nvfp4(codes, narrowed, out);
  } else {
    std::ranges::transform(scales, narrowed.begin(), [](float scale) {
      return static_cast<uint8_t>(std::bit_cast<uint32_t>(scale) >> 23);
    });
    decode_e8m0(narrowed, widened.floats());
    repack_mxfp4(codes, narrowed, out);
  }
  return std::ranges::equal(scales, widened.floats());
}

bool pack_affine(CodeKind kind, Bytes codes, const Scaling& scaling, const Codec& codec,
                 MutableBytes out) {
  constexpr size_t kHalf = kQ4_1.block_weights / 2;
  const unsigned bits = codec == kQ4_1 ? 4 : 5;
  const unsigned shift = kind == CodeKind::kSigned ? 1U << (bits - 1) : 0;
  uint8_t* block = out.data();
  for (size_t first = 0; first < codes.size(); first += 2 * kHalf, block += codec.block_bytes) {
    const size_t group = (scaling.first_column + first) / scaling.group_weights;
    const float least = -(scaling.zeros[group] + static_cast<float>(shift)) * scaling.scales[group];
    if (std::abs(least) > kF16.limit) return false;
    store(block, to_f16(scaling.scales[group]));
    store(block + 2, to_f16(least));
    uint8_t* nibbles = block + codec.block_bytes - kHalf;
    uint32_t fifth_bits = 0;
    for (size_t i = 0; i < kHalf; ++i) {
      const unsigned low = (codes[first + i] + shift) & 255;
      const unsigned high = (codes[first + kHalf + i] + shift) & 255;
      if ((low | high) >> bits != 0) return false;
      nibbles[i] = static_cast<uint8_t>((low & 15) | high << 4);
      fifth_bits |= (low >> 4) << i | (high >> 4) << (kHalf + i);
    }
    if (bits == 5) store(block + 4, fifth_bits);
  }
  return true;
}

}  // namespace kconv
