#include "convert/graph/k_repack.h"

#include <algorithm>
#include <array>

#include "convert/graph/coded_types.h"

namespace kconv {
namespace {

constexpr size_t kSuperBlock = 256;
using Levels = std::array<uint8_t, kSuperBlock>;

struct KType {
  const Codec* codec;
  unsigned bits;
  bool is_symmetric;
};

constexpr std::array kKTypes{KType{&kQ2_K, 2, false}, KType{&kQ3_K, 3, true},
                             KType{&kQ4_K, 4, false}, KType{&kQ5_K, 5, false},
                             KType{&kQ6_K, 6, true}};

// Takes `bits` of each level from `shift` up. Each run of `width` bytes gets one field from each of
// the next runs of `width` levels.
void put_plane(const Levels& levels, unsigned shift, unsigned bits, size_t width, uint8_t* out) {
  const size_t fields = 8 / bits;
  for (size_t i = 0; i < kSuperBlock; ++i) {
    const unsigned field = levels[i] >> shift & ((1U << bits) - 1);
    out[i / (width * fields) * width + i % width] |= field << (i / width % fields * bits);
  }
}

// Every sub-block's scale is 1, and its minimum the zero point. See docs/block-types.md.
void put_block(const Levels& levels, unsigned bits, uint16_t scale, unsigned zero, uint8_t* block) {
  if (bits == 2) {
    std::fill_n(block, 16, 1 | zero << 4);
    put_plane(levels, 0, 2, 32, block + 16);
    store(block + 80, scale);
    store(block + 82, scale);
  } else if (bits == 3) {
    put_plane(levels, 2, 1, 32, block);
    put_plane(levels, 0, 2, 32, block + 32);
    std::fill_n(block + 96, 8, 0x11);  // 33, as these count from 32
    std::fill_n(block + 104, 4, 0xAA);
    store(block + 108, scale);
  } else if (bits == 6) {
    put_plane(levels, 0, 4, 64, block);
    put_plane(levels, 4, 2, 32, block + 128);
    std::fill_n(block + 192, 16, 1);
    store(block + 208, scale);
  } else {
    store(block, scale);
    store(block + 2, scale);
    std::fill_n(block + 4, 4, 1);
    std::fill_n(block + 8, 4, zero | zero >> 4 << 6);
    std::fill_n(block + 12, 4, 1 | (zero & 15) << 4);
    if (bits == 5) put_plane(levels, 4, 1, 32, block + 16);
    put_plane(levels, 0, 4, 32, block + (bits == 5 ? 48 : 16));
  }
}

}  // namespace

const Codec* k_type(const Coding& c) {
  const uint64_t columns = c.shape.back();
  const bool has_wide_groups =
      c.block_columns >= columns || (c.block_columns % kSuperBlock == 0 && !c.is_reordered);
  const bool has_integers =
      c.kind == CodeKind::kSigned || (c.kind == CodeKind::kUnsigned && c.value_bits == 0);
  if (!c.has_smaller_repacks || !has_integers || !has_wide_groups || columns % kSuperBlock != 0 ||
      exact_type(c).is_float()) {
    return nullptr;
  }
  const auto* found = std::ranges::find(kKTypes, c.integer_bits(), &KType::bits);
  return found != kKTypes.end() && found->is_symmetric == c.is_symmetric ? found->codec : nullptr;
}

bool pack_k(CodeKind kind, Bytes codes, const Scaling& scaling, const Codec& codec,
            MutableBytes out) {
  const KType& type =
      *std::ranges::find_if(kKTypes, [&](const KType& row) { return *row.codec == codec; });
  const unsigned middle = 1U << (type.bits - 1);
  const unsigned shift = kind == CodeKind::kSigned ? middle : 0;
  std::ranges::fill(out, 0);
  for (size_t first = 0; first < codes.size(); first += kSuperBlock) {
    const size_t group = (scaling.first_column + first) / scaling.group_weights;
    const float zero = scaling.zeros[group] + static_cast<float>(shift);
    const auto whole = static_cast<unsigned>(std::clamp(zero, 0.0F, 2.0F * middle - 1));
    if (static_cast<float>(whole) != zero || (type.is_symmetric && whole != middle)) return false;
    Levels levels{};
    for (size_t i = 0; i < kSuperBlock; ++i) {
      levels[i] = static_cast<uint8_t>(codes[first + i] + shift);
    }
    if (std::ranges::max(levels) >= 2 * middle) return false;
    put_block(levels, type.bits, to_f16(scaling.scales[group]), whole,
              &out[first / kSuperBlock * codec.block_bytes]);
  }
  return true;
}

}  // namespace kconv
