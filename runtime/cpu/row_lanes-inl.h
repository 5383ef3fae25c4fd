// Gives each lane of a vector a row of its own, so that products need no sums across lanes.
// Included once per target.
#if defined(KCONV_ROW_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_ROW_LANES_INL_H
#undef KCONV_ROW_LANES_INL_H
#else
#define KCONV_ROW_LANES_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// These touch only the first `count` floats, where a vector has more. Other lanes load as 0.
HWY_INLINE Floats load_some(const float* from, size_t count) {
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(kFloats, from);
  std::array<float, kLanes> lanes{};
  std::memcpy(lanes.data(), from, count * sizeof(float));
  return hn::LoadU(kFloats, lanes.data());
}

HWY_INLINE void store_some(Floats values, float* to, size_t count) {
  if (HWY_LIKELY(count >= kLanes)) {
    hn::StoreU(values, kFloats, to);
    return;
  }
  std::array<float, kLanes> lanes;
  hn::StoreU(values, kFloats, lanes.data());
  std::memcpy(to, lanes.data(), count * sizeof(float));
}

HWY_INLINE float sum_of_lanes(Floats values) {
  return hn::GetLane(hn::SumOfLanes(kFloats, values));
}

#if HWY_TARGET != HWY_SCALAR
// Sixteen bytes from every fourth row.
template <class Tag>
HWY_INLINE hn::Vec<Tag> stack_rows(Tag tag, const uint8_t* from, size_t row_bytes) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return load_lanes(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, stack_rows(half, from + hn::MaxLanes(half) * row_bytes, row_bytes),
                       stack_rows(half, from, row_bytes));
  }
}
#endif

// Takes sixteen bytes from each of kLanes rows, and writes four vectors, `stride` words apart. Lane
// r of vector j is word j of row r.
template <class Word>
HWY_INLINE void transpose_words(const uint8_t* from, size_t row_bytes, Word* to, size_t stride) {
#if HWY_TARGET == HWY_SCALAR
  (void)row_bytes;
  for (size_t j = 0; j < 4; ++j) std::memcpy(to + j * stride, from + 4 * j, 4);
#else
  const hn::Repartition<uint64_t, FloatTag> pairs;
  const hn::Rebind<Word, FloatTag> words;
  const Words a = stack_rows(kWords, from, row_bytes);
  const Words b = stack_rows(kWords, from + row_bytes, row_bytes);
  const Words c = stack_rows(kWords, from + 2 * row_bytes, row_bytes);
  const Words d = stack_rows(kWords, from + 3 * row_bytes, row_bytes);
  const auto ab_early = hn::BitCast(pairs, hn::InterleaveLower(kWords, a, b));
  const auto cd_early = hn::BitCast(pairs, hn::InterleaveLower(kWords, c, d));
  const auto ab_late = hn::BitCast(pairs, hn::InterleaveUpper(kWords, a, b));
  const auto cd_late = hn::BitCast(pairs, hn::InterleaveUpper(kWords, c, d));
  hn::StoreU(hn::BitCast(words, hn::InterleaveLower(pairs, ab_early, cd_early)), words, to);
  hn::StoreU(hn::BitCast(words, hn::InterleaveUpper(pairs, ab_early, cd_early)), words,
             to + stride);
  hn::StoreU(hn::BitCast(words, hn::InterleaveLower(pairs, ab_late, cd_late)), words,
             to + 2 * stride);
  hn::StoreU(hn::BitCast(words, hn::InterleaveUpper(pairs, ab_late, cd_late)), words,
             to + 3 * stride);
#endif
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
