// Softmax attention in one pass over the keys, keeping the highest score so far. A block takes a
// few queries that share a key head, so that each key is read once for them all. If that makes too
// few blocks, the keys are split among more, and the parts are merged.
#include "runtime/cuda/kernels/attention.h"

#include "runtime/cuda/kernels/arithmetic.cuh"

namespace kconv::gpu {
namespace {

// For the softmax, each warp has a query and each lane a key.
constexpr unsigned kQueries = 4;
static_assert(kQueries == kBlockWarps);
constexpr unsigned kTileKeys = kWarp;

struct Q8Block {
  uint16_t scale;
  int8_t codes[32];
};

// Values 4 * quad to 4 * quad + 3.
template <CacheType kType>
KCONV_DEVICE float4 cached_quad(const uint8_t* vector, unsigned quad) {
  if constexpr (kType == CacheType::kF32) {
    return reinterpret_cast<const float4*>(vector)[quad];
  } else if constexpr (kType == CacheType::kQ8_0) {
    const Q8Block& block = reinterpret_cast<const Q8Block*>(vector)[quad / 8];
    const auto value = [&](unsigned i) {
      return from_f16_bits(block.scale) * static_cast<float>(block.codes[quad % 8 * 4 + i]);
    };
    return {value(0), value(1), value(2), value(3)};
  } else {
    const uint2 bits = reinterpret_cast<const uint2*>(vector)[quad];
    const auto value = [](uint32_t low) {
      return kType == CacheType::kF16 ? from_f16_bits(low) : from_bf16_bits(low);
    };
    return {value(bits.x), value(bits.x >> 16), value(bits.y), value(bits.y >> 16)};
  }
}

// Calls `use` with the type as a constant, which keeps the choice out of its loops.
template <class Use>
KCONV_DEVICE void with_type(CacheType type, const Use& use) {
  if (type == CacheType::kF16) return use(std::integral_constant<CacheType, CacheType::kF16>());
  if (type == CacheType::kF32) return use(std::integral_constant<CacheType, CacheType::kF32>());
  if (type == CacheType::kBF16) return use(std::integral_constant<CacheType, CacheType::kBF16>());
  use(std::integral_constant<CacheType, CacheType::kQ8_0>());
}

KCONV_DEVICE float4 scaled(float4 x, float factor, float4 plus = {}) {
  return {fmaf(x.x, factor, plus.x), fmaf(x.y, factor, plus.y), fmaf(x.z, factor, plus.z),
          fmaf(x.w, factor, plus.w)};
}

// A warp takes 32 values.
__global__ void remember_kernel(View from, size_t position, Cache cache, FaultRecord* fault) {
  const unsigned k = blockIdx.y * kBlockThreads + threadIdx.x;
  if (k >= round_up(from.width, 4)) return;
  float value = k < from.width ? vector_of(from, blockIdx.x)[k] : 0;
  if (!(fabsf(value) <= cache.limit)) {
    atomicExch(is_finite(value) ? &fault->has_overflowed : &fault->has_lost_values, 1U);
    value = 0;
  }
  uint8_t* to = cache.vector(blockIdx.x % from.heads, position + blockIdx.x / from.heads);
  if (cache.type == CacheType::kF32) {
    reinterpret_cast<float*>(to)[k] = value;
  } else if (cache.type == CacheType::kQ8_0) {
    const float scale = warp_max(fabsf(value)) / 127;
    Q8Block& block = reinterpret_cast<Q8Block*>(to)[k / 32];
    block.codes[k % 32] = static_cast<int8_t>(scale > 0x1p-100F ? roundf(value * (1 / scale)) : 0);
    if (lane() == 0) block.scale = __half_as_ushort(__float2half_rn(scale));
  } else {
    reinterpret_cast<uint16_t*>(to)[k] = cache.type == CacheType::kF16
                                             ? __half_as_ushort(__float2half_rn(value))
                                             : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
}

// A query's softmax over some of its keys: the highest score, and the sum of exp(score - peak).
struct Share {
  float peak, total;
};

// A key head's queries count through its query heads and then through the tokens. They are cut into
// groups, which are single tokens if each has its own keys, and no block spans two.
struct Attention {
  View queries, out;
  Cache keys, values;
  const uint32_t* chosen;
  float scale;
  unsigned position, chosen_count, window;
  unsigned sharing;  // query heads for each key head
  unsigned groups, group_size, group_blocks;
  unsigned first_key, splits, split_keys;  // the splits leave out keys that no query sees
  Share* shares;  // this and the next are for each vector and then each split
  float4* sums;
};

// The start of the tile with the earliest key in a window that ends before `end`.
constexpr unsigned first_tile_key(unsigned end, unsigned window) {
  return window == 0 || end < window ? 0 : (end - window) / kTileKeys * kTileKeys;
}

class QueryBlock {
 public:
  KCONV_DEVICE explicit QueryBlock(const Attention& a)
      : a_(a),
        key_head_(blockIdx.x / a.group_blocks / a.groups),
        group_(blockIdx.x / a.group_blocks % a.groups),
        first_(blockIdx.x % a.group_blocks * kQueries),
        key_quads_(static_cast<unsigned>(divide_up(a.keys.width, 4))),
        value_quads_(static_cast<unsigned>(divide_up(a.out.width, 4))),
        queries_(shared_memory<float4>()),
        sums_(queries_ + size_t{kQueries} * key_quads_),
        scores_(sums_ + size_t{kQueries} * value_quads_),
        rescales_(scores_ + kTileKeys) {}

  static size_t shared_bytes(const Attention& a) {
    return sizeof(float4) *
           (kQueries * (divide_up(a.keys.width, 4) + divide_up(a.out.width, 4)) + kTileKeys + 1);
  }

  KCONV_DEVICE void run() const {
    for (unsigned q = 0; q < kQueries; ++q) {
      const float* query = vector_of(a_.queries, vector(q));
      for (unsigned k = threadIdx.x; k < 4 * key_quads_; k += kBlockThreads) {
        part_of(queries_[q * key_quads_ + k / 4], k % 4) = k < a_.keys.width ? query[k] : 0;
      }
      for (unsigned quad = threadIdx.x; quad < value_quads_; quad += kBlockThreads) {
        sums_[q * value_quads_ + quad] = {};
      }
    }
    Share share{-INFINITY, 0};
    const unsigned split_start = a_.first_key + blockIdx.y * a_.split_keys;
    const unsigned start = std::max(split_start, first_tile_key(visible(0), a_.window));
    const unsigned end = std::min(split_start + a_.split_keys, visible(kQueries - 1));
    for (unsigned first = start; first < end; first += kTileKeys) {
      const unsigned count = std::min(end - first, unsigned{kTileKeys});
      __syncthreads();
      with_type(a_.keys.type, [&](auto type) { score<decltype(type)::value>(first, count); });
      __syncthreads();
      weigh(first, share);
      __syncthreads();
      with_type(a_.values.type,
                [&](auto type) { add_values<decltype(type)::value>(first, count); });
    }
    for (unsigned q = 0; q < kQueries && first_ + q < a_.group_size; ++q) {
      const size_t part = size_t{vector(q)} * a_.splits + blockIdx.y;
      if (threadIdx.x == q * kWarp) a_.shares[part] = share;
      for (unsigned quad = threadIdx.x; quad < value_quads_; quad += kBlockThreads) {
        a_.sums[part * value_quads_ + quad] = sums_[q * value_quads_ + quad];
      }
    }
  }

 private:
  static KCONV_DEVICE float& part_of(float4& quad, unsigned i) {
    return reinterpret_cast<float*>(&quad)[i];
  }

  // Past the end of the group, the last query is computed again.
  KCONV_DEVICE unsigned place(unsigned q) const {
    return group_ * a_.group_size + std::min(first_ + q, a_.group_size - 1);
  }
  KCONV_DEVICE unsigned vector(unsigned q) const {
    return place(q) / a_.sharing * static_cast<unsigned>(a_.queries.heads) +
           key_head_ * a_.sharing + place(q) % a_.sharing;
  }
  KCONV_DEVICE unsigned visible(unsigned q) const {
    const unsigned earlier = a_.position + place(q) / a_.sharing + 1;
    return a_.chosen != nullptr ? std::min(earlier, a_.chosen_count) : earlier;
  }
  KCONV_DEVICE const uint8_t* cached(const Cache& cache, unsigned i) const {
    return cache.vector(key_head_,
                        a_.chosen != nullptr ? a_.chosen[size_t{group_} * a_.chosen_count + i] : i);
  }

  template <CacheType kType>
  KCONV_DEVICE void score(unsigned first, unsigned count) const {
    for (unsigned i = warp_in_block(); i < count; i += kBlockWarps) {
      const uint8_t* key = cached(a_.keys, first + i);
      float dots[kQueries] = {};
#pragma unroll 4
      for (unsigned quad = lane(); quad < key_quads_; quad += kWarp) {
        const float4 k = cached_quad<kType>(key, quad);
#pragma unroll
        for (unsigned q = 0; q < kQueries; ++q) {
          const float4 x = queries_[q * key_quads_ + quad];
          dots[q] += k.x * x.x + k.y * x.y + k.z * x.z + k.w * x.w;
        }
      }
#pragma unroll
      for (unsigned q = 0; q < kQueries; ++q) {
        const float dot = warp_sum(dots[q]);
        if (lane() == 0) part_of(scores_[i], q) = dot * a_.scale + faults(dot);
      }
    }
  }

  // Turns the warp's scores into weights. A split holds whole tiles.
  KCONV_DEVICE void weigh(unsigned first, Share& share) const {
    const unsigned key = first + lane();
    const unsigned end = visible(warp_in_block());
    const bool is_seen = key < end && (a_.window == 0 || key + a_.window >= end);
    float& own = part_of(scores_[lane()], warp_in_block());
    const float score = is_seen ? own : -INFINITY;
    const float peak = fmaxf(share.peak, warp_max(score));
    const float weight = is_seen ? expf(score - peak) : 0;
    const float rescale = peak == share.peak ? 1 : expf(share.peak - peak);
    share = {peak, share.total * rescale + warp_sum(weight)};
    own = weight;
    if (lane() == 0) part_of(*rescales_, warp_in_block()) = rescale;
  }

  template <CacheType kType>
  KCONV_DEVICE void add_values(unsigned first, unsigned count) const {
    for (unsigned quad = threadIdx.x; quad < value_quads_; quad += kBlockThreads) {
      float4 sums[kQueries];
#pragma unroll
      for (unsigned q = 0; q < kQueries; ++q) {
        sums[q] = scaled(sums_[q * value_quads_ + quad], part_of(*rescales_, q));
      }
#pragma unroll 8
      for (unsigned i = 0; i < count; ++i) {
        const float4 value = cached_quad<kType>(cached(a_.values, first + i), quad);
        const float4 weights = scores_[i];
        sums[0] = scaled(value, weights.x, sums[0]);
        sums[1] = scaled(value, weights.y, sums[1]);
        sums[2] = scaled(value, weights.z, sums[2]);
        sums[3] = scaled(value, weights.w, sums[3]);
      }
#pragma unroll
      for (unsigned q = 0; q < kQueries; ++q) sums_[q * value_quads_ + quad] = sums[q];
    }
  }

  const Attention& a_;
  unsigned key_head_, group_, first_, key_quads_, value_quads_;
  float4 *queries_, *sums_;
  float4 *scores_, *rescales_;  // each has a part for each query
};

__global__ void __launch_bounds__(kBlockThreads, kFewestBlocks)
    attend_kernel(const __grid_constant__ Attention a) {
  QueryBlock(a).run();
}

__global__ void merge_splits_kernel(Attention a) {
  const Share* shares = a.shares + size_t{blockIdx.x} * a.splits;
  const size_t stride = round_up(a.out.width, 4);
  const float* sums =
      reinterpret_cast<const float*>(a.sums) + size_t{blockIdx.x} * a.splits * stride;
  float peak = -INFINITY;
  for (unsigned split = 0; split < a.splits; ++split) peak = fmaxf(peak, shares[split].peak);
  for (size_t k = threadIdx.x; k < a.out.width; k += kBlockThreads) {
    float sum = 0;
    float total = 0;
    for (unsigned split = 0; split < a.splits; ++split) {
      const float rescale = expf(shares[split].peak - peak);
      sum += rescale * sums[split * stride + k];
      total += rescale * shares[split].total;
    }
    vector_of(a.out, blockIdx.x)[k] = sum / total;
  }
}

}  // namespace

void remember(const Device& device, View from, size_t position, const Cache& cache,
              FaultRecord* fault) {
  launch(device, {from.tokens * from.heads, divide_up(from.width, kBlockThreads)}, remember_kernel,
         from, position, cache, fault);
}

void attend(Device& device, View queries, size_t position, const Cache& keys, const Cache& values,
            float scale, size_t window, const ChosenKeys& chosen, View out) {
  constexpr size_t kBlocksPerProcessor = 4;
  constexpr size_t kFewestSplitTiles = 2;
  const auto narrow = [](size_t size) { return static_cast<unsigned>(size); };
  Attention a{queries,
              out,
              keys,
              values,
              chosen.keys.get(),
              scale,
              narrow(position),
              narrow(chosen.count),
              narrow(window)};
  a.sharing = narrow(queries.heads / keys.heads);
  a.groups = narrow(chosen.keys ? queries.tokens : 1);
  a.group_size = narrow(queries.tokens / a.groups * a.sharing);
  a.group_blocks = narrow(divide_up(a.group_size, kQueries));

  const size_t blocks = keys.heads * a.groups * a.group_blocks;
  a.first_key = first_tile_key(a.position + 1, a.window);
  const size_t tiles =
      divide_up(chosen.keys ? chosen.count : position + queries.tokens - a.first_key, kTileKeys);
  const size_t wanted_splits = divide_up(kBlocksPerProcessor * device.processor_count(), blocks);
  const size_t split_tiles = std::max(divide_up(tiles, wanted_splits), kFewestSplitTiles);
  a.splits = narrow(divide_up(tiles, split_tiles));
  a.split_keys = narrow(split_tiles * kTileKeys);

  const size_t vectors = queries.tokens * queries.heads;
  const std::shared_ptr<Share> shares = device.allocate<Share>(vectors * a.splits);
  const std::shared_ptr<float4> sums =
      device.allocate<float4>(vectors * a.splits * divide_up(out.width, 4));
  a.shares = shares.get();
  a.sums = sums.get();
  launch(device, {blocks, a.splits, QueryBlock::shared_bytes(a)}, attend_kernel, a);
  launch(device, {vectors}, merge_splits_kernel, a);
}

}  // namespace kconv::gpu
