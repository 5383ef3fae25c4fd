#include "quant/codes.h"

#include <algorithm>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/codes.cc"
#include <hwy/foreach_target.h>

#include "quant/narrow_floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

void split_nibbles(const uint8_t* HWY_RESTRICT pairs, size_t count, uint8_t* HWY_RESTRICT codes) {
  for (size_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = pairs[i] & 15;
    codes[2 * i + 1] = pairs[i] >> 4;
  }
  if (count % 2 != 0) codes[count - 1] = pairs[count / 2] & 15;
}

// Eight fields fill `bits` bytes. Three steps part them into fours, pairs and ones.
void split_stream(Bytes stream, size_t bits, MutableBytes codes) {
  const auto part = [&](uint64_t packed, size_t fields, uint64_t places) {
    const uint64_t mask = ((uint64_t{1} << fields * bits) - 1) * places;
    return (packed & mask) | (packed >> fields * bits & mask) << 8 * fields;
  };
  const auto spread = [&](uint64_t packed) {
    return part(part(part(packed, 4, 1), 2, 0x100000001), 1, 0x1000100010001);
  };
  size_t i = 0;
  size_t at = 0;
  for (; i + 8 <= codes.size() && at + 8 <= stream.size(); i += 8, at += bits) {
    store(&codes[i], spread(load<uint64_t>(&stream[at])));
  }
  for (; i < codes.size(); i += 8, at += bits) {
    uint64_t packed = 0;
    std::memcpy(&packed, &stream[at], std::min(bits, stream.size() - at));
    packed = spread(packed);
    std::memcpy(&codes[i], &packed, std::min<size_t>(8, codes.size() - i));
  }
}

void fields_along(Bytes words, unsigned bits, bool straddles, size_t first, MutableBytes codes) {
  if (bits == 4) {
    split_nibbles(&words[first / 2], codes.size(), codes.data());
  } else if (straddles || 32 % bits == 0) {
    split_stream(words.subspan(first / 8 * bits), bits, codes);
  } else {
    const size_t word_fields = 32 / bits;
    for (size_t i = 0, word = first / word_fields, field = first % word_fields; i < codes.size();
         ++word, field = 0) {
      const auto packed = load<uint32_t>(&words[4 * word]);
      for (; field < word_fields && i < codes.size(); ++field) {
        codes[i++] = packed >> field * bits & ((1U << bits) - 1);
      }
    }
  }
}

template <class Word>
void take_field(const uint8_t* HWY_RESTRICT words, FieldPlace place, size_t count,
                uint8_t* HWY_RESTRICT codes) {
  for (size_t i = 0; i < count; ++i) {
    const uint32_t word = load<Word>(words + i * sizeof(Word)) + place.addend;
    codes[i] = word >> place.shift & ((1U << place.bits) - 1);
  }
}

void fields_across(Bytes words, Bytes below, const FieldPlace& place, MutableBytes codes) {
  const auto take = place.word_bytes == 1 ? take_field<uint8_t> : take_field<uint32_t>;
  take(words.data(), place, codes.size(), codes.data());
  for (size_t i = 0; !below.empty() && i < codes.size(); ++i) {
    codes[i] |= below[4 * i] << (32 - place.shift) & ((1U << place.bits) - 1);
  }
}

template <CodeKind kKind>
HWY_INLINE Floats values_at(const uint8_t* codes) {
  const Words code = hn::PromoteTo(kWords, hn::LoadU(kOctets, codes));
  if constexpr (kKind == CodeKind::kUnsigned) return to_floats(code);
  if constexpr (kKind == CodeKind::kSigned) return to_floats(code ^ splat_word(128)) - splat(128);
  if constexpr (kKind == CodeKind::kE4M3) return e4m3_values(code);
  if constexpr (kKind == CodeKind::kE2M1) return e2m1_values(code);
  return e2m1_values(code) + splat(0);
}

template <CodeKind kKind>
void scale_as(Bytes codes, const Scaling& scaling, std::span<float> out) {
  const uint8_t* from = codes.data();
  float* to = out.data();
  const size_t whole = round_down(codes.size(), kLanes);
  const size_t first = scaling.first_column;
  const size_t group = scaling.group_weights;
  if (group == 1) {
    const float* scales = &scaling.scales[first];
    const float* zeros = &scaling.zeros[first];
    for (size_t i = 0; i < whole; i += kLanes) {
      const Floats value = values_at<kKind>(from + i) - hn::LoadU(kFloats, zeros + i);
      hn::StoreU(value * hn::LoadU(kFloats, scales + i), kFloats, to + i);
    }
  }
  for (size_t i = 0, k = first / group; group != 1 && i < whole; ++k) {
    const Floats scale = splat(scaling.scales[k]);
    const Floats zero = splat(scaling.zeros[k]);
    for (const size_t end = std::min(whole, (k + 1) * group - first); i < end; i += kLanes) {
      hn::StoreU((values_at<kKind>(from + i) - zero) * scale, kFloats, to + i);
    }
  }
  std::array<uint8_t, kMaxLanes> rest{};
  std::array<float, kMaxLanes> values{};
  std::copy(from + whole, from + codes.size(), rest.begin());
  hn::StoreU(values_at<kKind>(rest.data()), kFloats, values.data());
  for (size_t i = whole; i < codes.size(); ++i) {
    const size_t k = (first + i) / group;
    to[i] = (values[i - whole] - scaling.zeros[k]) * scaling.scales[k];
  }
}

void scale_row(CodeKind kind, Bytes codes, const Scaling& scaling, std::span<float> out) {
  constexpr std::array kByKind{scale_as<CodeKind::kUnsigned>, scale_as<CodeKind::kSigned>,
                               scale_as<CodeKind::kE4M3>, scale_as<CodeKind::kE2M1>,
                               scale_as<CodeKind::kE2M1WithOneZero>};
  kByKind.at(static_cast<size_t>(kind))(codes, scaling, out);
}

// `flip` makes signed codes unsigned.
template <unsigned kBits>
bool repack_as(Bytes codes, uint8_t flip, const Scaling& scaling, uint8_t* block) {
  uint16_t seen = 0;
  for (size_t i = 0; i < codes.size(); i += 32, block += 2 + 4 * kBits) {
    const size_t k = (scaling.first_column + i) / scaling.group_weights;
    const auto offset =
        static_cast<uint16_t>((1 << (kBits - 1)) - flip - static_cast<int>(scaling.zeros[k]));
    std::array<uint8_t, 32> fields;
    for (size_t j = 0; j < 32; ++j) {
      const auto field = static_cast<uint16_t>((codes[i + j] ^ flip) + offset);
      seen |= field;
      fields[j] = kBits == 8 ? field ^ 128 : field;
    }
    store(block, to_f16(scaling.scales[k]));
    if constexpr (kBits == 8) {
      store(block + 2, fields);
      continue;
    }
    // The product gathers one bit of each byte in its top byte.
    for (size_t j = 0; kBits == 5 && j < 4; ++j) {
      const uint64_t fifths = load<uint64_t>(&fields[8 * j]) >> 4 & 0x0101010101010101;
      block[2 + j] = fifths * 0x0102040810204080 >> 56;
    }
    for (size_t j = 0; j < 16; ++j) {
      block[4 * kBits - 14 + j] = (fields[j] & 15) | fields[j + 16] << 4;
    }
  }
  return seen >> kBits == 0;
}

bool repack_row(CodeKind kind, Bytes codes, const Scaling& scaling, unsigned bits,
                MutableBytes blocks) {
  const uint8_t flip = kind == CodeKind::kSigned ? 128 : 0;
  if (bits == 4) return repack_as<4>(codes, flip, scaling, blocks.data());
  return (bits == 5 ? repack_as<5> : repack_as<8>)(codes, flip, scaling, blocks.data());
}

GroupSurvey survey_numbers(Bytes numbers, size_t group_weights) {
  const size_t count = numbers.size() / 4;
  int32_t lowest = INT32_MAX;
  int32_t highest = INT32_MIN;
  int32_t differences = 0;
  for (size_t i = 0; i < count; ++i) {
    lowest = std::min(lowest, load<int32_t>(numbers.data() + 4 * i));
    highest = std::max(highest, load<int32_t>(numbers.data() + 4 * i));
  }
  for (size_t i = 0, k = 0; i < count && differences == 0; ++k) {
    for (const size_t end = std::min(count, i + group_weights); i < end; ++i) {
      differences |= load<int32_t>(numbers.data() + 4 * i) ^ static_cast<int32_t>(k);
    }
  }
  return {lowest, highest, differences == 0};
}

// Up to this many vectors of table, a shuffle of each costs less than a load for every lane.
constexpr size_t kMostShuffles = kLanes;

// So many vectors of columns go together, to share the loads and hide the shuffles' latency.
constexpr size_t kVectors = 4;

HWY_INLINE void spread_vectors(std::span<const float> table, const uint8_t* numbers, float* out) {
  std::array<Words, kVectors> lanes;
  std::array<Words, kVectors> firsts;
  std::array<Floats, kVectors> entries;
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) {
    const Words number = load_lanes(kWords, numbers + 4 * kLanes * v);
    lanes[v] = number & splat_word(kLanes - 1);
    firsts[v] = number ^ lanes[v];
    entries[v] = splat(0);
  }
  for (uint32_t first = 0; first < table.size(); first += kLanes) {
    const Floats part = hn::LoadU(kFloats, &table[first]);
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      entries[v] =
          choose(hn::RebindMask(kFloats, firsts[v] == splat_word(first)),
                 hn::TableLookupLanes(part, hn::IndicesFromVec(kFloats, lanes[v])), entries[v]);
    }
  }
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) hn::StoreU(entries[v], kFloats, out + kLanes * v);
}

void spread_entries(std::span<const float> table, Bytes numbers, std::span<float> out) {
  size_t i = 0;
  for (; table.size() <= kMostShuffles * kLanes && i + kVectors * kLanes <= out.size();
       i += kVectors * kLanes) {
    spread_vectors(table, &numbers[4 * i], &out[i]);
  }
  for (; i < out.size(); ++i) out[i] = table[load<uint32_t>(&numbers[4 * i])];
}

// A 16-bit scale leaves room in an F32 for a whole zero point, so one lookup can fetch both.
constexpr uint32_t kZeroMask = 1023;
constexpr int kZeroBias = 512;

bool join_entries(std::span<float> scales, std::span<const float> zeros) {
  bool fits = true;
  for (size_t k = 0; k < scales.size(); ++k) {
    fits &= (std::bit_cast<uint32_t>(scales[k]) & kZeroMask) == 0 &&
            std::abs(zeros[k]) < kZeroBias &&
            zeros[k] == static_cast<float>(static_cast<int>(zeros[k]));
  }
  for (size_t k = 0; fits && k < scales.size(); ++k) {
    scales[k] = std::bit_cast<float>(std::bit_cast<uint32_t>(scales[k]) |
                                     (static_cast<int>(zeros[k]) + kZeroBias));
  }
  return fits;
}

void spread_scaling(std::span<float> scales, std::span<const float> zeros, Bytes numbers,
                    std::span<float> out) {
  const size_t count = out.size() / 2;
  const bool is_joined = count % kLanes == 0 && join_entries(scales, zeros);
  spread_entries(scales, numbers, out.first(count));
  if (!is_joined) spread_entries(zeros, numbers, out.last(count));
  for (size_t i = 0; is_joined && i < count; i += kLanes) {
    const Words both = hn::BitCast(kWords, hn::LoadU(kFloats, &out[i]));
    const Words zero = both & splat_word(kZeroMask);
    hn::StoreU(hn::BitCast(kFloats, both ^ zero), kFloats, &out[i]);
    hn::StoreU(to_floats(zero) - splat(kZeroBias), kFloats, &out[count + i]);
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(fields_along);
HWY_EXPORT(fields_across);
HWY_EXPORT(scale_row);
HWY_EXPORT(repack_row);
HWY_EXPORT(survey_numbers);
HWY_EXPORT(spread_scaling);

void unpack_along(Bytes words, unsigned bits, bool straddles, size_t first, MutableBytes codes) {
  HWY_DYNAMIC_DISPATCH(fields_along)(words, bits, straddles, first, codes);
}

void unpack_across(Bytes words, Bytes below, const FieldPlace& place, MutableBytes codes) {
  HWY_DYNAMIC_DISPATCH(fields_across)(words, below, place, codes);
}

void scale_codes(CodeKind kind, Bytes codes, const Scaling& scaling, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(scale_row)(kind, codes, scaling, out);
}

void widen_codes(CodeKind kind, Bytes codes, std::span<float> out) {
  constexpr std::array<float, 1> kOne{1};
  constexpr std::array<float, 1> kZero{0};
  scale_codes(kind, codes, {kOne, kZero, round_up(codes.size() + 1, 16)}, out);
}

bool repack_codes(CodeKind kind, Bytes codes, const Scaling& scaling, unsigned bits,
                  MutableBytes blocks) {
  return HWY_DYNAMIC_DISPATCH(repack_row)(kind, codes, scaling, bits, blocks);
}

bool repack_q2_0(CodeKind kind, Bytes codes, const Scaling& scaling, MutableBytes blocks) {
  unsigned seen = 0;
  for (size_t first = 0; first < codes.size(); first += 64) {
    const size_t group = (scaling.first_column + first) / scaling.group_weights;
    const int top = static_cast<int>(scaling.zeros[group]) + 1;
    uint8_t* block = &blocks[first / 64 * 18];
    store(block, to_f16(-scaling.scales[group]));
    std::fill_n(block + 2, 16, 0);
    for (size_t i = 0; i < 64; ++i) {
      const uint8_t code = codes[first + i];
      const unsigned field = top - (kind == CodeKind::kSigned ? static_cast<int8_t>(code) : code);
      seen |= field;
      block[2 + i / 4] |= field << (i % 4 * 2);
    }
  }
  return seen < 4;
}

void repack_nvfp4(Bytes codes, Bytes scales, MutableBytes blocks) {
  for (size_t group = 0; group < codes.size() / 16; ++group) {
    uint8_t* block = &blocks[group / 4 * 36];
    block[group % 4] = scales[group];
    for (size_t j = 0; j < 8; ++j) {
      block[4 + group % 4 * 8 + j] = codes[16 * group + j] | codes[16 * group + 8 + j] << 4;
    }
  }
}

void repack_mxfp4(Bytes codes, Bytes scales, MutableBytes blocks) {
  for (size_t group = 0; group < codes.size() / 32; ++group) {
    uint8_t* block = &blocks[group * 17];
    block[0] = scales[group];
    for (size_t j = 0; j < 16; ++j) {
      block[1 + j] = codes[32 * group + j] | codes[32 * group + 16 + j] << 4;
    }
  }
}

GroupSurvey survey_groups(Bytes numbers, size_t group_weights) {
  return HWY_DYNAMIC_DISPATCH(survey_numbers)(numbers, group_weights);
}

void spread_by_group(std::span<float> scales, std::span<const float> zeros, Bytes numbers,
                     std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(spread_scaling)(scales, zeros, numbers, out);
}

}  // namespace kconv
#endif
