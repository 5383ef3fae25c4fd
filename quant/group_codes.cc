#include "quant/group_codes.h"

#include <utility>

#include "quant/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/group_codes.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

constexpr size_t kLargestGroup = 128;

// F32 scales are chosen among BF16's values, so that they repack into GGUF blocks without rounding.
HWY_INLINE Floats storable(Floats scales, bool is_f16) {
  if (is_f16) return hn::Max(nearest_f16(scales), splat(0x1p-24F));
  const Words bits = round_to_bf16(hn::Max(scales, splat(0x1p-59F))) & splat_word(0xFFFF0000);
  return hn::BitCast(kFloats, bits);
}

// A group in each lane. The first trial is the packing library's own rule, so no group is worse.
Floats best_scales(std::span<const Floats> weights, float top, bool is_f16) {
  Floats highest = splat(0);
  Floats lowest = splat(0);
  for (const Floats& weight : weights) {
    highest = hn::Max(highest, weight);
    lowest = hn::Min(lowest, weight);
  }
  const Floats unclipped = hn::Max(highest / splat(top), lowest / splat(-top - 1));
  const bool is_narrow = top < 8;
  const int trials = is_narrow ? 13 : 5;
  Floats best = splat(0);
  Floats least_error = infinite();
  for (int trial = 0; trial <= trials; ++trial) {
    const float stretch = is_narrow ? 1.1F - 0.025F * (trial - 1) : 1.024F - 0.008F * (trial - 1);
    const Floats scale = storable(trial == 0 ? hn::Max(highest, hn::Neg(lowest)) / splat(top + 0.5F)
                                             : unclipped * splat(stretch),
                                  is_f16);
    const Floats inverse = splat(1) / scale;
    Floats error = splat(0);
    for (const Floats& weight : weights) {
      const Floats miss =
          fused_less(nearest_integer(weight, inverse, -top - 1, top), scale, weight);
      error = fused(miss, miss, error);
    }
    best = choose(error < least_error, scale, best);
    least_error = hn::Min(error, least_error);
  }
  return best;
}

// Writes the codes if `scale_type` is null, and otherwise the scales.
void encode_groups(std::span<const float> weights, CodeForm form, size_t group, bool is_f16,
                   const Codec* scale_type, MutableBytes out) {
  const unsigned bits = bits_of(form);
  const uint32_t flip = form == CodeForm::kSignedBytes ? 128 : 0;
  const auto top = static_cast<float>((1 << (bits - 1)) - 1);
  const size_t group_count = weights.size() / group;
  for (size_t first = 0; first < group_count; first += kLanes) {
    const size_t count = std::min(kLanes, group_count - first);
    std::array<float, kMaxLanes> lanes{};
    std::array<Floats, kLargestGroup> columns;
    for (size_t i = 0; i < group; ++i) {
      for (size_t lane = 0; lane < count; ++lane) lanes[lane] = weights[(first + lane) * group + i];
      columns[i] = hn::LoadU(kFloats, lanes.data());
    }
    hn::StoreU(best_scales(std::span(columns).first(group), top, is_f16), kFloats, lanes.data());
    if (scale_type != nullptr) {
      scale_type->encode(std::span(lanes).first(count),
                         out.subspan(scale_type->bytes_for(first), scale_type->bytes_for(count)));
      continue;
    }
    for (size_t lane = 0; lane < count; ++lane) {
      const size_t start = (first + lane) * group;
      std::array<uint32_t, kLargestGroup> codes;
      for (size_t i = 0; i < group; i += kLanes) {
        const Floats code = nearest_integer(hn::LoadU(kFloats, &weights[start + i]),
                                            splat(1 / lanes[lane]), -top - 1, top);
        hn::StoreU(to_words(code + splat(top + 1)), kWords, &codes[i]);
      }
      uint8_t* to = &out[start * bits / 8];
      for (size_t i = 0; bits == 8 && i < group; ++i) to[i] = codes[i] ^ flip;
      for (size_t i = 0; bits == 4 && i < group / 2; ++i) {
        to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
      }
    }
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(encode_groups);

namespace {

struct Variant {
  CodeForm form;
  unsigned group_weights;
  const Codec* scale_type;
  bool writes_scales;
};

constexpr size_t kVariantCount = size_t{3} * 3 * 3 * 2;

constexpr Variant variant_at(size_t index) {
  return {static_cast<CodeForm>(index / 18), 32U << index / 6 % 3,
          std::array{&kF32, &kF16, &kBF16}[index / 2 % 3], index % 2 == 1};
}

template <size_t kIndex>
void encode_variant(const Rows& rows, MutableBytes out) {
  constexpr Variant kVariant = variant_at(kIndex);
  HWY_DYNAMIC_DISPATCH(encode_groups)
  (rows.weights, kVariant.form, kVariant.group_weights, *kVariant.scale_type == kF16,
   kVariant.writes_scales ? kVariant.scale_type : nullptr, out);
}

// They are in no GGUF, so their ids are beyond its own. The revision tells their pieces apart.
template <size_t kIndex>
constexpr Codec variant_codec() {
  constexpr Variant kVariant = variant_at(kIndex);
  return {kVariant.writes_scales ? "group scales" : "group codes",
          1000 + kIndex,
          kVariant.group_weights,
          kVariant.writes_scales ? kVariant.scale_type->block_bytes
                                 : kVariant.group_weights * bits_of(kVariant.form) / 8,
          nullptr,
          encode_variant<kIndex>,
          kLargestF16 * 6,
          100 + kIndex};
}

template <size_t... kIndices>
constexpr std::array<Codec, kVariantCount> variant_codecs(
    std::index_sequence<kIndices...> /*all*/) {
  return {variant_codec<kIndices>()...};
}

constexpr std::array kVariantCodecs = variant_codecs(std::make_index_sequence<kVariantCount>());

}  // namespace

GroupCodecs group_codecs(CodeForm form, unsigned group_weights, const Codec& scale_type) {
  size_t index = 0;
  while (variant_at(index).form != form || variant_at(index).group_weights != group_weights ||
         *variant_at(index).scale_type != scale_type) {
    index += 2;
    require(index < kVariantCount);
  }
  return {kVariantCodecs.at(index), kVariantCodecs.at(index + 1)};
}

}  // namespace kconv
#endif
