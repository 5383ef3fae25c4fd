#include "quant/floats.h"

#include "quant/codec.h"
#include "quant/codes.h"
#include "quant/small_floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/floats.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// The portable targets' F16 conversions neither round nor keep infinities.
constexpr bool kHasF16 = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;
constexpr hn::Rebind<hwy::float16_t, FloatTag> kF16s;

void widen_f16(Bytes in, std::span<float> out) {
  size_t i = 0;
  for (; kHasF16 && i + hn::Lanes(kFloats) <= out.size(); i += hn::Lanes(kFloats)) {
    hn::StoreU(hn::PromoteTo(kFloats, load_lanes(kF16s, &in[2 * i])), kFloats, &out[i]);
  }
  for (; i < out.size(); ++i) out[i] = from_f16(load<uint16_t>(&in[2 * i]));
}

void narrow_to_f16(std::span<const float> in, MutableBytes out) {
  size_t i = 0;
  for (; kHasF16 && i + hn::Lanes(kFloats) <= in.size(); i += hn::Lanes(kFloats)) {
    store_lanes(hn::DemoteTo(kF16s, hn::LoadU(kFloats, &in[i])), kF16s, &out[2 * i]);
  }
  for (; i < in.size(); ++i) store(&out[2 * i], to_f16(in[i]));
}

void widen_bf16(Bytes in, std::span<float> out) {
  size_t i = 0;
  for (; i + hn::Lanes(kFloats) <= out.size(); i += hn::Lanes(kFloats)) {
    const Words bits = hn::PromoteTo(kWords, load_lanes(kHalves, &in[2 * i]));
    hn::StoreU(hn::BitCast(kFloats, hn::ShiftLeft<16>(bits)), kFloats, &out[i]);
  }
  for (; i < out.size(); ++i) out[i] = from_bf16(load<uint16_t>(&in[2 * i]));
}

void narrow_to_bf16(std::span<const float> in, MutableBytes out) {
  size_t i = 0;
  for (; i + hn::Lanes(kFloats) <= in.size(); i += hn::Lanes(kFloats)) {
    const Words bits = hn::ShiftRight<16>(round_to_bf16(hn::LoadU(kFloats, &in[i])));
    store_lanes(hn::DemoteTo(kHalves, hn::BitCast(kInts, bits)), kHalves, &out[2 * i]);
  }
  for (; i < in.size(); ++i) store(&out[2 * i], to_bf16(in[i]));
}

// Without its sign, a float's bits order as integers do, with infinity and NaN at the top.
template <class Int>
HWY_INLINE std::optional<size_t> find_above(Bytes values, Int largest_bits) {
  constexpr Int kMagnitude = std::numeric_limits<Int>::max();
  const hn::ScalableTag<Int> tag;
  const size_t count = values.size() / sizeof(Int);
  auto peak = hn::Zero(tag);
  size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto bits = load_lanes(tag, &values[i * sizeof(Int)]);
    peak = hn::Max(peak, hn::And(bits, hn::Set(tag, kMagnitude)));
  }
  if (!hn::AllFalse(tag, hn::Gt(peak, hn::Set(tag, largest_bits)))) i = 0;
  for (; i < count; ++i) {
    if ((load<Int>(&values[i * sizeof(Int)]) & kMagnitude) > largest_bits) return i;
  }
  return std::nullopt;
}

std::optional<size_t> find_above_16(Bytes values, int16_t bits) { return find_above(values, bits); }
std::optional<size_t> find_above_32(Bytes values, int32_t bits) { return find_above(values, bits); }

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(widen_f16);
HWY_EXPORT(narrow_to_f16);
HWY_EXPORT(widen_bf16);
HWY_EXPORT(narrow_to_bf16);
HWY_EXPORT(find_above_16);
HWY_EXPORT(find_above_32);

void decode_f32(Bytes in, std::span<float> out) {
  std::copy(in.begin(), in.end(), writable_bytes(out).begin());
}
void encode_f32(std::span<const float> in, MutableBytes out) {
  std::copy_n(reinterpret_cast<const uint8_t*>(in.data()), in.size_bytes(), out.begin());
}
void decode_f16(Bytes in, std::span<float> out) { HWY_DYNAMIC_DISPATCH(widen_f16)(in, out); }
void encode_f16(std::span<const float> in, MutableBytes out) {
  HWY_DYNAMIC_DISPATCH(narrow_to_f16)(in, out);
}
void decode_bf16(Bytes in, std::span<float> out) { HWY_DYNAMIC_DISPATCH(widen_bf16)(in, out); }
void encode_bf16(std::span<const float> in, MutableBytes out) {
  HWY_DYNAMIC_DISPATCH(narrow_to_bf16)(in, out);
}
void decode_f8_e4m3(Bytes in, std::span<float> out) { widen_codes(CodeKind::kE4M3, in, out); }

std::optional<size_t> find_non_finite(const Codec& codec, Bytes values) {
  if (codec == kF32) return HWY_DYNAMIC_DISPATCH(find_above_32)(values, 0x7F7FFFFF);
  return HWY_DYNAMIC_DISPATCH(find_above_16)(values, codec == kF16 ? 0x7BFF : 0x7F7F);
}

std::optional<size_t> find_beyond(std::span<const float> values, float limit) {
  const Bytes bytes{reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()};
  return HWY_DYNAMIC_DISPATCH(find_above_32)(bytes, std::bit_cast<int32_t>(limit));
}

}  // namespace kconv
#endif
