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

#include "quant/carry-inl.h"
#include "quant/rows.h"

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

// A run whose weights are targets, and have taken on the errors of all the columns before it.
template <size_t kWeights>
struct CarriedRun : Run<kWeights> {
  const float* shares;  // as Carry gives them
  const float* costs_in_eights;
  Floats* errors;  // where its final rounding must leave them

  // Adds to the later targets their shares of weight i's error.
  HWY_INLINE void hand_on(size_t i, Floats error, std::array<Floats, kWeights>& targets) const {
#pragma GCC unroll 32
    for (size_t j = i + 1; j < kWeights; ++j) {
      targets[j] = fused(error, splat(shares[i * kPanelColumns + j]), targets[j]);
    }
  }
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

  // The block at `column` of a band whose earlier columns have been rounded.
  HWY_INLINE Block(const LaneStarts& weights, Carry& carry, size_t column)
      : is_weighted_(true), carry_(&carry), column_(column) {
    load_into_lanes(weights, weights_);
    carry.catch_up(0, column, weights_);
    for (size_t i = 0; i < kWeights; ++i) costs_[i] = splat(carry.costs(column)[i]);
  }

  bool is_weighted() const { return is_weighted_; }
  // If so, each of its runs must be carried and rounded in turn, to scales that then stay.
  bool is_carried() const { return carry_ != nullptr; }

  template <size_t kRunWeights = kWeights>
  HWY_INLINE CarriedRun<kRunWeights> carry_to_run(size_t index = 0) const {
    const size_t column = column_ + index * kRunWeights;
    carry_->catch_up(column_, column, {&weights_[index * kRunWeights], kRunWeights});
    return {run<kRunWeights>(index), carry_->shares(column), carry_->costs_in_eights(column),
            carry_->errors(column)};
  }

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
  Carry* carry_ = nullptr;
  size_t column_ = 0;
  mutable std::array<Floats, kWeights> weights_;  // which carrying moves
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

  // The first `count` lanes, each `stride` bytes after the one before.
  HWY_INLINE void write(size_t count, uint8_t* out, size_t stride = kBytes) const {
    std::array<std::array<float, kWordCount>, kLanes> blocks;
    for (size_t first = 0; first < kWordCount; first += kLanes) {
      Square square;
      for (size_t i = 0; i < kLanes; ++i) square[i] = hn::BitCast(kFloats, words_[first + i]);
      transpose(square);
      for (size_t lane = 0; lane < kLanes; ++lane) {
        hn::StoreU(square[lane], kFloats, &blocks[lane][first]);
      }
    }
    for (size_t lane = 0; lane < count; ++lane) {
      std::memcpy(&out[lane * stride], blocks[lane].data(), kBytes);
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
    bits.write(count, &out[first * Type::kBytes]);
  }
}

// Here a lane has a row, and takes its blocks in order.
template <class Type>
HWY_NOINLINE void encode_carried_blocks(const Rows& rows, MutableBytes out) {
  const size_t columns = rows.importance.size();
  const size_t row_count = rows.weights.size() / columns;
  const size_t row_bytes = columns / Type::kWeights * Type::kBytes;
  Carry carry(*rows.compensation, rows.importance);
  for (size_t first = 0; first < row_count; first += kLanes) {
    const size_t count = std::min(kLanes, row_count - first);
    for (size_t column = 0; column < columns; column += Type::kWeights) {
      LaneStarts weights;
      for (size_t lane = 0; lane < kLanes; ++lane) {
        weights[lane] = &rows.weights[(first + std::min(lane, count - 1)) * columns + column];
      }
      BlockBits<Type::kBytes> bits;
      Type::encode(Block<Type::kWeights>(weights, carry, column), bits);
      bits.write(count, &out[first * row_bytes + column / Type::kWeights * Type::kBytes],
                 row_bytes);
    }
    if (!rows.losses.empty()) carry.write_losses(rows.losses.subspan(first, count));
  }
}

// For a type that can encode a block that is_carried().
template <class Type>
HWY_INLINE void encode_compensating(const Rows& rows, MutableBytes out) {
  rows.compensation != nullptr ? encode_carried_blocks<Type>(rows, out)
                               : encode_blocks<Type>(rows, out);
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
