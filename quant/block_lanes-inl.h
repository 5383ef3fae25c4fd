// How blocks get into vector lanes and out again. Included once per target.
//
// Each lane holds one block, and no lane ever talks to another. An encoder therefore reads like
// scalar code for one block, and gives the same bytes at any vector width.
#if defined(KCONV_BLOCK_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_BLOCK_LANES_INL_H
#undef KCONV_BLOCK_LANES_INL_H
#else
#define KCONV_BLOCK_LANES_INL_H
#endif

#include <algorithm>
#include <array>
#include <span>

#include "quant/rows.h"
#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

using Square = std::array<Floats, kLanes>;

HWY_INLINE void transpose([[maybe_unused]] Square& square) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (size_t width = 1; width < kLanes; width *= 2) {
    const Square before = square;
#pragma GCC unroll 8
    for (size_t i = 0; i < kLanes / 2; ++i) {
      square[i] = hn::ConcatEven(kFloats, before[2 * i + 1], before[2 * i]);
      square[kLanes / 2 + i] = hn::ConcatOdd(kFloats, before[2 * i + 1], before[2 * i]);
    }
  }
#endif
}

// Where each lane's values start.
using LaneStarts = std::array<const float*, kLanes>;

inline void load_into_lanes(const LaneStarts& starts, std::span<Floats> values) {
  for (size_t first = 0; first < values.size(); first += kLanes) {
    Square square;
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane) {
      square[lane] = hn::LoadU(kFloats, starts[lane] + first);
    }
    transpose(square);
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) values[first + i] = square[i];
  }
}

// Consecutive weights of a block. Every search minimises the sum of cost * error^2.
template <size_t kWeights, bool kIsFlat = false>
struct Run {
  const Floats* weights;
  const Floats* costs;  // above 0

  // Where all are known to be 1, the compiler leaves out a fifth of a search's work.
  HWY_INLINE Floats cost(size_t i) const { return kIsFlat ? splat(1) : costs[i]; }
};

template <size_t kWeights>
class Block {
 public:
  // `importance` is null if there is none.
  HWY_INLINE Block(const LaneStarts& weights, const LaneStarts* importance)
      : is_weighted_(importance != nullptr) {
    load_into_lanes(weights, weights_);
    if (importance == nullptr) {
      costs_.fill(splat(1));
    } else {
      load_into_lanes(*importance, costs_);
      normalize_costs();
    }
  }

  bool is_weighted() const { return is_weighted_; }

  template <size_t kRunWeights = kWeights>
  HWY_INLINE Run<kRunWeights> run(size_t index = 0) const {
    return {&weights_[index * kRunWeights], &costs_[index * kRunWeights]};
  }

 private:
  // The largest becomes 1, so that no sum overflows. The floor keeps columns that calibration never
  // saw from being given up, and makes a block of zero importance an unweighted one.
  HWY_INLINE void normalize_costs() {
    std::array<Floats, 2> largest{splat(0x1p-120F), splat(0x1p-120F)};
    for (size_t i = 0; i < kWeights; i += 2) {
      largest = {hn::Max(largest[0], costs_[i]), hn::Max(largest[1], costs_[i + 1])};
    }
    const Floats inverse = splat(1) / hn::Max(largest[0], largest[1]);
    for (Floats& cost : costs_) cost = fused(cost, inverse, splat(0x1p-22F));
  }

  bool is_weighted_;
  std::array<Floats, kWeights> weights_;
  std::array<Floats, kWeights> costs_;
};

// A block's bytes, which start as zeros.
template <size_t kBytes>
class BlockBits {
 public:
  HWY_INLINE BlockBits() { words_.fill(splat_word(0)); }

  // Writes the low `count` bits of `value`, from bit `bit` counted from the start of byte `byte`.
  HWY_INLINE void put(size_t byte, size_t bit, size_t count, Words value) {
    const size_t word = (8 * byte + bit) / 32;
    const int shift = static_cast<int>((8 * byte + bit) % 32);
    const Words field = value & splat_word((1U << count) - 1);
    words_[word] = words_[word] | hn::ShiftLeftSame(field, shift);
    if (count > 1 && shift + count > 32) {
      words_[word + 1] = words_[word + 1] | hn::ShiftRightSame(field, 32 - shift);
    }
  }
  HWY_INLINE void put_f16(size_t byte, Floats value) { put(byte, 0, 16, f16_bits(value)); }

  // As many lanes as `out` has room for.
  HWY_INLINE void write(MutableBytes out) const {
    std::array<std::array<float, kWordCount>, kLanes> blocks;
    for (size_t first = 0; first < kWordCount; first += kLanes) {
      Square square;
      for (size_t i = 0; i < kLanes; ++i) square[i] = hn::BitCast(kFloats, words_[first + i]);
      transpose(square);
      for (size_t lane = 0; lane < kLanes; ++lane) {
        hn::StoreU(square[lane], kFloats, &blocks[lane][first]);
      }
    }
    for (size_t lane = 0; lane < out.size() / kBytes; ++lane) {
      std::memcpy(&out[lane * kBytes], blocks[lane].data(), kBytes);
    }
  }

 private:
  static constexpr size_t kWordCount = round_up(divide_up(kBytes, 4), kLanes);
  std::array<Words, kWordCount> words_;
};

// A Type has kWeights and kBytes, decode(const uint8_t*, float*) for one block, and
// encode(const Block<kWeights>&, BlockBits<kBytes>&) for a block in each lane.
template <class Type>
HWY_INLINE void decode_blocks(Bytes in, std::span<float> out) {
  for (size_t b = 0; b < out.size() / Type::kWeights; ++b) {
    Type::decode(&in[b * Type::kBytes], &out[b * Type::kWeights]);
  }
}

template <class Type>
HWY_INLINE void encode_blocks(const Rows& rows, MutableBytes out) {
  const size_t block_count = rows.weights.size() / Type::kWeights;
  size_t column = 0;
  for (size_t first = 0; first < block_count; first += kLanes) {
    const size_t count = std::min(kLanes, block_count - first);
    LaneStarts weights;
    LaneStarts importance;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      weights[lane] = &rows.weights[(first + std::min(lane, count - 1)) * Type::kWeights];
      if (column >= rows.importance.size()) column = 0;
      importance[lane] = rows.importance.data() + column;
      column += Type::kWeights;
    }
    BlockBits<Type::kBytes> bits;
    Type::encode(Block<Type::kWeights>(weights, rows.importance.empty() ? nullptr : &importance),
                 bits);
    bits.write(out.subspan(first * Type::kBytes, count * Type::kBytes));
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
