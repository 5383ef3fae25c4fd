// The 8-bit dot product of AVX-512 comes with a target that Highway builds only on request.
#define HWY_WANT_AVX3_DL

#include "runtime/cpu/block_products.h"

#include "convert/graph/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/block_products.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/block_layouts-inl.h"
#include "runtime/cpu/row_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

void round_inputs_kernel(const float* inputs, std::span<RoundedRun> runs) {
  const hn::Rebind<int8_t, FloatTag> signed_octets;
  for (RoundedRun& run : runs) {
    Floats peaks = splat(0x1p-100F);
#pragma GCC unroll 4
    for (size_t i = 0; i < RoundedRun::kSize; i += kLanes) {
      peaks = hn::Max(hn::Abs(hn::LoadU(kFloats, inputs + i)), peaks);
    }
    peaks = hn::MaxOfLanes(kFloats, peaks);
    const Floats inverse = splat(127) / peaks;
    run.scale = hn::GetLane(peaks) * (1.0F / 127);
    for (size_t half = 0; half < 2; ++half) {
      Floats sums = splat(0);
#pragma GCC unroll 2
      for (size_t i = 16 * half; i < 16 * half + 16; i += kLanes) {
        const Floats codes = hn::Round(hn::LoadU(kFloats, inputs + i) * inverse);
        hn::StoreU(hn::DemoteTo(signed_octets, hn::ConvertTo(kInts, codes)), signed_octets,
                   &run.codes[i]);
        sums = sums + codes;
      }
      run.half_sums[half] = sum_of_lanes(sums) * run.scale;
    }
    run.sum = run.half_sums[0] + run.half_sums[1];
    inputs += RoundedRun::kSize;
  }
}

#if KCONV_HAS_BYTE_DOT

// Rows are transposed this many weights at a time, which no type needs more bytes for than Q8_1.
constexpr size_t kStageWeights = 512;
constexpr size_t kStageBytes = kStageWeights / 32 * 36;
constexpr size_t kStageWords = (kStageBytes / 4 + 4) * kLanes;

// kLanes rows that may be read in whole steps of 16 bytes: as stored or, at the edge, a copy.
class RowBand {
 public:
  HWY_NOINLINE RowBand(const StoredRows& rows, size_t first)
      : row_bytes_(rows.row_bytes()), data_(rows.data + first * row_bytes_) {
    const size_t wanted = kLanes * row_bytes_ + 16;
    if (first < rows.count && static_cast<size_t>(rows.end - data_) >= wanted) return;
    const MutableBytes bytes = copy_.emplace(divide_up(wanted, sizeof(float))).bytes();
    const size_t present = std::min(rows.count - std::min(first, rows.count), kLanes) * row_bytes_;
    std::fill(std::copy_n(data_, present, bytes.begin()), bytes.end(), 0);
    data_ = bytes.data();
  }
  HWY_NOINLINE ~RowBand() = default;

  // The rows are many streams, which the CPU's own prefetcher is slow to follow, but the next band
  // is one range. Each step asks for its share of that. On Zen 5, asking here and not while
  // multiplying took decoding Q4_K from 17 to 23 GB/s.
  HWY_NOINLINE void transpose(size_t offset_bytes, size_t size_bytes, uint32_t* words) const {
    const uint8_t* from = data_ + offset_bytes;
    const size_t row_bytes = row_bytes_;
    const uintptr_t next = reinterpret_cast<uintptr_t>(data_) + kLanes * (row_bytes + offset_bytes);
    for (size_t at = 0; at < size_bytes; at += 16) {
#pragma GCC unroll 4
      for (size_t line = 0; line < kLanes * 16; line += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end of the weights
        __builtin_prefetch(reinterpret_cast<const void*>(next + kLanes * at + line));
      }
      transpose_words(from + at, row_bytes, words + at / 4 * kLanes, kLanes);
    }
  }

 private:
  size_t row_bytes_;
  const uint8_t* data_;
  std::optional<Scratch> copy_;
};

// Calls `sink.take(layout, first_weight)` for each block of the rows.
template <class L, class Sink>
HWY_INLINE void for_each_block(const RowBand& band, size_t width, const WordCodebook* codebook,
                               Sink& sink) {
  constexpr size_t kBlockBytes = L::kBlockBytes;
  constexpr size_t kBlockWeights = L::kWeights;
  static_assert(kStageWeights % kBlockWeights == 0 && kBlockWeights % RoundedRun::kSize == 0);
  static_assert(kStageWeights / kBlockWeights * kBlockBytes <= kStageBytes);
  static_assert(L::kRun == RoundedRun::kSize || L::kRun == RoundedRun::kSize / 2);
  alignas(64) std::array<uint32_t, kStageWords> words;
  L layout;
  layout.codebook = codebook;
  for (size_t first = 0; first < width; first += kStageWeights) {
    const size_t blocks = std::min(kStageWeights, width - first) / kBlockWeights;
    const size_t offset_bytes = first / kBlockWeights * kBlockBytes;
    band.transpose(offset_bytes, blocks * kBlockBytes, words.data());
    for (size_t block = 0; block < blocks; ++block) {
      layout.words = &words[block * kBlockBytes / 4 * kLanes];
      layout.skew = block * kBlockBytes % 4;
      sink.take(layout, first + block * kBlockWeights);
    }
  }
}

template <class L>
using DotOf = ByteDot<code_class(L::kLargestCode)>;

template <class L>
HWY_INLINE CodeGrid biased_grid(const L& layout, size_t i) {
  const CodeGrid grid = layout.grid(i);
  if constexpr (DotOf<L>::kCodeBias == 0) return grid;
  return {grid.scale, hn::MulAdd(grid.scale, splat(DotOf<L>::kCodeBias), grid.offset)};
}

HWY_INLINE Words four_inputs(const RoundedRun& run, size_t i) {
  return splat_word(load<uint32_t>(&run.codes[i % RoundedRun::kSize]));
}

// Adds the product of kRun weights and their inputs, from i.
template <size_t kRun>
HWY_INLINE Floats add_run(Floats sum, Floats dot, CodeGrid grid, const RoundedRun& run, size_t i) {
  const float inputs = kRun == RoundedRun::kSize ? run.sum : run.half_sums[i / 16 % 2];
  return hn::MulAdd(dot * grid.scale, splat(run.scale),
                    hn::MulAdd(grid.offset, splat(inputs), sum));
}

// With one input, codes go straight into their products.
struct SingleProduct {
  template <class L>
  HWY_INLINE void take(const L& layout, size_t first) {
#pragma GCC unroll 16
    for (size_t i = 0; i < L::kWeights; i += L::kRun) {
      const RoundedRun& run = input[first / RoundedRun::kSize + i / RoundedRun::kSize];
      auto dot = DotOf<L>::zero();
#pragma GCC unroll 8
      for (size_t step = 0; step < L::kRun / 4; ++step) {
        dot.add(step, layout.codes(i + 4 * step), four_inputs(run, i + 4 * step));
      }
      sum = add_run<L::kRun>(sum, dot.total(), biased_grid(layout, i), run, i);
    }
  }

  const RoundedRun* input;
  Floats sum;
};

// With more, the codes of this many bands are kept in a panel, for this many inputs at a time.
constexpr size_t kTileBands = kLanes == 16 ? 2 : 1;
constexpr size_t kTileInputs = HWY_TARGET <= HWY_AVX3_DL ? 6 : 4;

template <size_t kRun>
struct PanelRun {
  std::array<Words, kRun / 4> codes;
  CodeGrid grid;
};

template <size_t kRun>
struct PanelFiller {
  template <class L>
  HWY_INLINE void take(const L& layout, size_t first) {
    PanelRun<kRun>* HWY_RESTRICT runs = band + first / kRun * kTileBands;
#pragma GCC unroll 16
    for (size_t i = 0; i < L::kWeights; i += kRun) {
      PanelRun<kRun> run;
#pragma GCC unroll 8
      for (size_t step = 0; step < kRun / 4; ++step) run.codes[step] = layout.codes(i + 4 * step);
      run.grid = biased_grid(layout, i);
      runs[i / kRun * kTileBands] = run;
    }
  }

  PanelRun<kRun>* band;
};

template <class Dot, size_t kRun, size_t kInputs>
HWY_NOINLINE void multiply_tile(const RoundedRun* inputs, size_t run_count,
                                const PanelRun<kRun>* panel, size_t rows, Outputs out) {
  constexpr size_t kCells = kInputs * kTileBands;
  Floats sums[kCells];
#pragma GCC unroll 12
  for (Floats& sum : sums) sum = splat(0);
  for (const RoundedRun* run = inputs; run != inputs + run_count; ++run) {
#pragma GCC unroll 1
    for (size_t i = 0; i < RoundedRun::kSize; i += kRun, panel += kTileBands) {
      Dot dots[kCells];
#pragma GCC unroll 12
      for (Dot& dot : dots) dot = Dot::zero();
#pragma GCC unroll 8
      for (size_t step = 0; step < kRun / 4; ++step) {
#pragma GCC unroll 12
        for (size_t n = 0; n < kCells; ++n) {
          dots[n].add(
              step, panel[n % kTileBands].codes[step],
              splat_word(load<uint32_t>(&run[n / kTileBands * run_count].codes[i + 4 * step])));
        }
      }
#pragma GCC unroll 12
      for (size_t n = 0; n < kCells; ++n) {
        sums[n] = add_run<kRun>(sums[n], dots[n].total(), panel[n % kTileBands].grid,
                                run[n / kTileBands * run_count], i);
      }
    }
  }
  alignas(64) std::array<float, kCells * kLanes> tile;
#pragma GCC unroll 12
  for (size_t n = 0; n < kCells; ++n) hn::Store(sums[n], kFloats, &tile[n * kLanes]);
  for (size_t n = 0; n < kCells; ++n) {
    const size_t first = n % kTileBands * kLanes;
    if (first < rows) {
      store_some(hn::Load(kFloats, &tile[n * kLanes]), out.at(n / kTileBands) + first,
                 rows - first);
    }
  }
}

template <class Dot, size_t kRun>
HWY_NOINLINE void multiply_panel(const RoundedRun* inputs, size_t count, size_t run_count,
                                 const PanelRun<kRun>* panel, size_t rows, Outputs out) {
  size_t i = 0;
  for (; i + kTileInputs <= count; i += kTileInputs) {
    multiply_tile<Dot, kRun, kTileInputs>(inputs + i * run_count, run_count, panel, rows,
                                          out.from(i));
  }
  for (; i + 2 <= count; i += 2) {
    multiply_tile<Dot, kRun, 2>(inputs + i * run_count, run_count, panel, rows, out.from(i));
  }
  if (i < count) {
    multiply_tile<Dot, kRun, 1>(inputs + i * run_count, run_count, panel, rows, out.from(i));
  }
}

template <class L>
void block_product(const RoundedRun* inputs, size_t count, const StoredRows& rows, Outputs out) {
  const WordCodebook* codebook = word_codebook(rows.codec);
  if (count == 1) {
    for (size_t first = 0; first < rows.count; first += kLanes) {
      SingleProduct product{inputs, splat(0)};
      for_each_block<L>(RowBand(rows, first), rows.width, codebook, product);
      store_some(product.sum, out.data + first, rows.count - first);
    }
    return;
  }
  const Scratch space(rows.width / L::kRun * kTileBands * sizeof(PanelRun<L::kRun>) /
                      sizeof(float));
  auto* panel = reinterpret_cast<PanelRun<L::kRun>*>(space.floats().data());
  for (size_t first = 0; first < rows.count; first += kTileBands * kLanes) {
#pragma GCC unroll 1
    for (size_t band = 0; band < kTileBands; ++band) {
      PanelFiller<L::kRun> filler{panel + band};
      for_each_block<L>(RowBand(rows, first + band * kLanes), rows.width, codebook, filler);
    }
    multiply_panel<DotOf<L>>(inputs, count, rows.width / RoundedRun::kSize, panel,
                             rows.count - first, out.from(0, first));
  }
}

template <class... Layouts>
BlockProduct find_among(const std::tuple<Layouts...>& /*layouts*/, const Codec& codec) {
  BlockProduct found = nullptr;
  ((found = Layouts::kTypeId == codec.gguf_id ? block_product<Layouts> : found), ...);
  return found;
}

BlockProduct find_block_product_kernel(const Codec& codec) {
  return find_among(BlockLayouts(), codec);
}

#else

BlockProduct find_block_product_kernel(const Codec& /*codec*/) { return nullptr; }

#endif

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(round_inputs_kernel);
HWY_EXPORT(find_block_product_kernel);

void round_inputs(const float* inputs, std::span<RoundedRun> runs) {
  HWY_DYNAMIC_DISPATCH(round_inputs_kernel)(inputs, runs);
}

BlockProduct find_block_product(const Codec& codec) {
  return HWY_DYNAMIC_DISPATCH(find_block_product_kernel)(codec);
}

}  // namespace kconv
#endif
