// The block layouts with a thread as the lane, and those of floats and of an expert file's planes.
#pragma once

#include "runtime/cuda/kernels/arithmetic.cuh"
#include "runtime/cuda/kernels/matrices.h"

namespace kconv::gpu {

using Words = uint32_t;
using Floats = float;

KCONV_DEVICE Floats splat(float value) { return value; }
KCONV_DEVICE Words splat_word(uint32_t value) { return value; }
KCONV_DEVICE Floats to_floats(Words words) { return static_cast<float>(words); }
KCONV_DEVICE Words shifted_down(Words words, unsigned bits) { return words >> bits; }
KCONV_DEVICE Words shifted_up(Words words, unsigned bits) { return words << bits; }
KCONV_DEVICE Words larger(Words a, Words b) { return a > b ? a : b; }
KCONV_DEVICE Floats from_f32_bits(Words bits) { return __uint_as_float(bits); }
KCONV_DEVICE Floats signed_byte(Words words, unsigned k) {
  return static_cast<int8_t>(words >> 8 * k);
}
KCONV_DEVICE Floats unless_equal(Words words, uint32_t number, Floats floats) {
  return words == number ? 0 : floats;
}
KCONV_DEVICE Words add_bytes(Words a, Words b) { return __vadd4(a, b); }
KCONV_DEVICE Words bytes_above(Words words, uint8_t limit) {
  return __vsetgtu4(words, limit * 0x01010101U);
}
KCONV_DEVICE Words gather(const uint32_t* words, Words index) { return words[index]; }

// The table's entries for the four lowest nibbles. A permutation picks among eight bytes.
KCONV_DEVICE Words look_up_four(const ByteTable& table, Words nibbles) {
  const Words within = nibbles & 0x7777;
  return __byte_perm(__byte_perm(table[0], table[1], within),
                     __byte_perm(table[2], table[3], within), (nibbles >> 1 & 0x4444) | 0x3210);
}

// Callers want both nibbles of each byte, and so share the look-ups.
KCONV_DEVICE Words look_up_nibbles(const ByteTable& table, Words words, unsigned bit) {
  return __byte_perm(look_up_four(table, words), look_up_four(table, words >> 16),
                     bit == 0 ? 0x6420 : 0x7531);
}

KCONV_DEVICE Words choose_bytes(Words bits, unsigned bit, Words yes, Words no) {
  const Words mask = ((bits >> bit & 15) * 0x00204081 & 0x01010101) * 255;
  return (yes & mask) | (no & ~mask);
}

// A block at any address, read as aligned words. That may touch 8 bytes beyond it.
template <bool kIsAligned>
struct BlockWords {
  // `aligned` is a multiple of 4.
  KCONV_DEVICE void place(const void* aligned, size_t offset_bytes) {
    words = static_cast<const uint32_t*>(aligned) + offset_bytes / 4;
    skew = offset_bytes % 4;
  }
  KCONV_DEVICE Words word(unsigned byte) const {
    const unsigned within = (kIsAligned ? 0 : skew) + byte % 4;
    const uint32_t* low = words + within / 4 + byte / 4;
    if (kIsAligned && within == 0) return *low;
    return __funnelshift_r(low[0], low[1], 8 * within);
  }

  const uint32_t* words;
  unsigned skew;
};

#define KCONV_LANES KCONV_DEVICE
#include "runtime/layouts/layouts.inc"
#undef KCONV_LANES

constexpr unsigned kRunWeights = 32;

// A run of a plane's codes, with the even weight in the low nibble, and its scale from the other.
template <bool kIsFp4>
struct PlaneLayout : LaneBlock<true> {
  static constexpr unsigned kWeights = kRunWeights;
  static constexpr unsigned kBlockBytes = 16;
  static constexpr unsigned kRun = kRunWeights;
  static constexpr uint32_t kLargestCode = kIsFp4 ? 24 : 15;

  KCONV_DEVICE void load_scale(const Matrices& matrices, const uint8_t* matrix, size_t row,
                               unsigned run) {
    const uint8_t* plane = matrix + matrices.rows * matrices.row_bytes;
    const unsigned runs = matrices.type.group_runs;
    const unsigned row_runs = static_cast<unsigned>(matrices.width) / kRunWeights;
    const size_t at = runs == 1 ? row * row_runs + run : row * (row_runs / runs) + run / runs;
    if constexpr (kIsFp4) {
      // 255 is NaN, and the grid's own arithmetic makes it so.
      scale = e8m0_grid(plane[at]);
    } else {
      const uint16_t bits = reinterpret_cast<const uint16_t*>(plane)[at];
      scale = CodeGrid::around(matrices.type.plane_scale == PlaneScale::kF16 ? from_f16_bits(bits)
                                                                             : from_bf16_bits(bits),
                               8);
    }
  }

  KCONV_DEVICE CodeGrid grid(unsigned /*i*/) const { return scale; }
  KCONV_DEVICE Words codes(unsigned i) const {
    const unsigned byte = i / 8 * 4;
    if constexpr (kIsFp4) return look_up_four(fp4_codes(), word(byte) >> 4 * (i % 8));
    return __byte_perm(fields(byte, 0, 4), fields(byte, 4, 4), i % 8 == 0 ? 0x5140 : 0x7362);
  }

  CodeGrid scale;
};

// Points a layout at block `block` of a row, which is `offset_bytes` from the aligned `bytes`.
template <class L>
KCONV_DEVICE L layout_at(const Matrices& matrices, const uint8_t* matrix, size_t row,
                         unsigned block, const void* bytes, size_t offset_bytes) {
  L layout;
  layout.place(bytes, offset_bytes);
  layout.codebook = matrices.type.codebook;
  if constexpr (std::is_same_v<L, PlaneLayout<true>> || std::is_same_v<L, PlaneLayout<false>>) {
    layout.load_scale(matrices, matrix, row, block);
  }
  return layout;
}

KCONV_DEVICE float weight_of(CodeGrid grid, Words codes, unsigned k) {
  return fmaf(grid.scale, to_floats(codes >> 8 * k & 255), grid.offset);
}

template <uint32_t kId>
struct FloatLayout {
  static constexpr uint32_t kTypeId = kId;
  static constexpr bool kIsHalf = kId == id_of("F16");
  using Stored = std::conditional_t<kId == id_of("F32"), uint32_t, uint16_t>;

  static KCONV_DEVICE float value(uint32_t bits) {
    if constexpr (sizeof(Stored) == 4) return from_f32_bits(bits);
    return kIsHalf ? from_f16_bits(bits) : from_bf16_bits(bits);
  }
};
using FloatLayouts =
    std::tuple<FloatLayout<id_of("F32")>, FloatLayout<id_of("F16")>, FloatLayout<id_of("BF16")>>;

// Calls `use` with a null pointer to the one of the layouts that has the id, if any does.
template <class... Layouts, class Use>
bool use_layout(const std::tuple<Layouts...>* /*layouts*/, uint32_t id, const Use& use) {
  return ((Layouts::kTypeId == id && (use(static_cast<Layouts*>(nullptr)), true)) || ...);
}

template <class UseFloats, class UseBlocks>
void with_layout(const MatrixType& type, const UseFloats& use_floats, const UseBlocks& use_blocks) {
  if (type.plane_scale == PlaneScale::kE8M0) {
    return use_blocks(static_cast<PlaneLayout<true>*>(nullptr));
  }
  if (type.plane_scale != PlaneScale::kNone) {
    return use_blocks(static_cast<PlaneLayout<false>*>(nullptr));
  }
  const bool is_known = use_layout(static_cast<FloatLayouts*>(nullptr), type.id, use_floats) ||
                        use_layout(static_cast<BlockLayouts*>(nullptr), type.id, use_blocks);
  if (!is_known) check(cudaErrorInvalidValue, "find a kernel for a type");
}

}  // namespace kconv::gpu
