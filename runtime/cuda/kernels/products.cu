// Matrices times vectors, with a warp for each row and a row of the grid for each vector.
//
// Blocks have sizes such as 17 and 18 bytes, which no lane could load widely. So the warp copies a
// stage of its row to shared memory in aligned pieces of 16 bytes, one stage ahead, and each lane
// takes runs of 32 weights from there.
#include <cuda_pipeline_primitives.h>

#include "runtime/cuda/kernels/layouts.cuh"

namespace kconv::gpu {
namespace {

constexpr unsigned kStageWeights = 2048;

// With room for a start that is not aligned, and for reading past the last block.
template <class L>
constexpr unsigned kStagePieces = kStageWeights / L::kWeights * L::kBlockBytes / 16 + 2;

struct Destination {
  View out;
  Gating gating;
  bool is_gated;

  // Of the parts that the lanes hold.
  KCONV_DEVICE void write_sum(size_t row, float part) const {
    const float sum = warp_sum(part);
    if (lane() != 0) return;
    float& to = vector_of(out, blockIdx.y)[row];
    to = is_gated ? gated(gating, to, sum) : sum;
  }
};

// Inputs are laid out anew for the blocks. Each run is kPieces of 16 bytes, and piece p of all of a
// vector's runs lies together, so that lanes with neighbouring runs load neighbouring pieces.
template <unsigned kCount>
struct RunPieces {
  static constexpr unsigned kPieces = kCount;

  KCONV_DEVICE uint4& piece(unsigned p) const { return first[size_t{p} * run_count]; }

  uint4* first;
  unsigned run_count;
};

template <class Run>
KCONV_DEVICE Run run_at(uint4* inputs, unsigned run_count, unsigned run) {
  return {{inputs + size_t{blockIdx.y} * Run::kPieces * run_count + run, run_count}};
}

struct ExactRun : RunPieces<8> {
  KCONV_DEVICE void write(float value) const {
    reinterpret_cast<float*>(&piece(lane() / 4))[lane() % 4] = value;
  }

  // With the weights from `i` of the block.
  template <class L>
  KCONV_DEVICE float add_product(const L& layout, unsigned i, float sum) const {
#pragma unroll
    for (unsigned p = 0; p < kPieces; ++p) {
      const CodeGrid grid = layout.grid(i + 4 * p / L::kRun * L::kRun);
      const Words codes = layout.codes(i + 4 * p);
      const uint4 x = piece(p);
      sum = fmaf(weight_of(grid, codes, 0), from_f32_bits(x.x), sum);
      sum = fmaf(weight_of(grid, codes, 1), from_f32_bits(x.y), sum);
      sum = fmaf(weight_of(grid, codes, 2), from_f32_bits(x.z), sum);
      sum = fmaf(weight_of(grid, codes, 3), from_f32_bits(x.w), sum);
    }
    return sum;
  }
};

// What is taken from each code, since the instruction for four products takes signed bytes.
template <class L>
constexpr uint32_t kBias = L::kLargestCode > 127 ? 128 : 0;

// Two pieces of codes, and one with their scale and the sum of each half. Inputs that are not
// finite make the sums NaN.
struct RoundedRun : RunPieces<3> {
  KCONV_DEVICE void write(float value) const {
    const float peak = warp_max(fmaxf(fabsf(value), 0x1p-100F));
    const float code = rintf(value * (127 / peak));
    const float scale = peak * (1.0F / 127);
    reinterpret_cast<int8_t*>(&piece(lane() / 16))[lane() % 16] =
        static_cast<int8_t>(__float2int_rn(code));
    const float early = warp_sum(lane() < 16 ? code : 0) * scale;
    const float late = warp_sum(lane() < 16 ? 0 : code) * scale;
    if (lane() == 0) {
      piece(2) = {__float_as_uint(scale), __float_as_uint(early), __float_as_uint(late), 0};
    }
  }

  template <class L>
  static KCONV_DEVICE int add_half(const L& layout, unsigned i, uint4 inputs, int dot) {
    const auto add = [&](unsigned step, uint32_t four) {
      const Words codes = layout.codes(i + 4 * step) ^ each_byte(kBias<L>);
      dot = __dp4a(static_cast<int>(codes), static_cast<int>(four), dot);
    };
    add(0, inputs.x);
    add(1, inputs.y);
    add(2, inputs.z);
    add(3, inputs.w);
    return dot;
  }

  template <class L>
  KCONV_DEVICE float add_product(const L& layout, unsigned i, float sum) const {
    const uint4 totals = piece(2);
    const auto add = [&](CodeGrid grid, int dot, float inputs) {
      const float offset = kBias<L> == 0 ? grid.offset : fmaf(grid.scale, kBias<L>, grid.offset);
      sum = fmaf(grid.scale * static_cast<float>(dot), from_f32_bits(totals.x),
                 fmaf(offset, inputs, sum));
    };
    const int early = add_half(layout, i, piece(0), 0);
    if constexpr (L::kRun == kRunWeights) {
      add(layout.grid(i), add_half(layout, i + 16, piece(1), early),
          from_f32_bits(totals.y) + from_f32_bits(totals.z));
    } else {
      add(layout.grid(i), early, from_f32_bits(totals.y));
      add(layout.grid(i + 16), add_half(layout, i + 16, piece(1), 0), from_f32_bits(totals.z));
    }
    return sum;
  }
};

template <class Run>
__global__ void lay_out_kernel(View in, uint4* inputs) {
  const auto run_count = static_cast<unsigned>(in.width / kRunWeights);
  const auto run = static_cast<unsigned>(warp_in_grid());
  if (run >= run_count) return;
  run_at<Run>(inputs, run_count, run).write(vector_of(in, blockIdx.y)[run * kRunWeights + lane()]);
}

template <class L, class Run>
__global__ void __launch_bounds__(kBlockThreads, kFewestBlocks)
    block_product_kernel(Matrices matrices, uint4* inputs, Destination to) {
  constexpr unsigned kBlockRuns = L::kWeights / kRunWeights;
  constexpr unsigned kStageRuns = kStageWeights / kRunWeights;
  constexpr unsigned kStageBytes = kStageWeights / L::kWeights * L::kBlockBytes;
  static_assert(kStageBytes % 16 == 0, "every stage of a row starts with the same skew");

  const size_t row = warp_in_grid();
  if (row >= matrices.rows) return;
  const uint8_t* matrix = matrices.matrix(blockIdx.y % static_cast<unsigned>(to.out.heads));
  const uint8_t* start = matrix + row * matrices.row_bytes;
  const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(start) % 16);
  const auto* pieces = reinterpret_cast<const uint4*>(start - skew);
  const auto piece_count = static_cast<unsigned>((skew + matrices.row_bytes + 15) / 16);
  const auto run_count = static_cast<unsigned>(matrices.width / kRunWeights);

  const auto room_of = [](unsigned stage) {
    return shared_memory<uint4>() + (2 * warp_in_block() + stage % 2) * kStagePieces<L>;
  };
  const auto fetch = [&](unsigned stage) {
    const unsigned end = stage * kStageRuns < run_count ? piece_count : 0;
#pragma unroll
    for (unsigned step = 0; step <= kStageBytes / 16; step += kWarp) {
      const unsigned p = step + lane();
      const unsigned from = stage * (kStageBytes / 16) + p;
      if (p <= kStageBytes / 16 && from < end) {
        __pipeline_memcpy_async(room_of(stage) + p, pieces + from, 16);
      }
    }
    __pipeline_commit();
  };

  float sum = 0;
  fetch(0);
  for (unsigned stage = 0; stage * kStageRuns < run_count; ++stage) {
    fetch(stage + 1);
    __pipeline_wait_prior(1);
    __syncwarp();
#pragma unroll
    for (unsigned step = 0; step < kStageRuns; step += kWarp) {
      const unsigned within = step + lane();
      const unsigned run = stage * kStageRuns + within;
      if (run >= run_count) continue;
      const L layout = layout_at<L>(matrices, matrix, row, run / kBlockRuns, room_of(stage),
                                    skew + within / kBlockRuns * L::kBlockBytes);
      sum = run_at<Run>(inputs, run_count, run)
                .add_product(layout, within % kBlockRuns * kRunWeights, sum);
    }
    __syncwarp();
  }
  to.write_sum(row, sum);
}

// Adds the products of the weights in a piece.
template <class L>
KCONV_DEVICE float add_piece(uint4 weights, const float4* inputs, float sum) {
  const auto add = [&](float4 x, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    sum = fmaf(L::value(a), x.x,
               fmaf(L::value(b), x.y, fmaf(L::value(c), x.z, fmaf(L::value(d), x.w, sum))));
  };
  if constexpr (sizeof(typename L::Stored) == 4) {
    add(inputs[0], weights.x, weights.y, weights.z, weights.w);
  } else {
    add(inputs[0], weights.x, weights.x >> 16, weights.y, weights.y >> 16);
    add(inputs[1], weights.z, weights.z >> 16, weights.w, weights.w >> 16);
  }
  return sum;
}

template <class L>
__global__ void __launch_bounds__(kBlockThreads)
    float_product_kernel(Matrices matrices, View in, Destination to) {
  using Stored = typename L::Stored;
  constexpr unsigned kPieceWeights = 16 / sizeof(Stored);
  const size_t row = warp_in_grid();
  if (row >= matrices.rows) return;
  const uint8_t* start =
      matrices.matrix(blockIdx.y % static_cast<unsigned>(in.heads)) + row * matrices.row_bytes;
  const float* x = vector_of(in, blockIdx.y);
  const auto width = static_cast<unsigned>(in.width);
  const unsigned piece_count = is_aligned(start) && is_aligned(x) ? width / kPieceWeights : 0;
  float sum = 0;
#pragma unroll 4
  for (unsigned p = lane(); p < piece_count; p += kWarp) {
    sum = add_piece<L>(__ldcs(reinterpret_cast<const uint4*>(start) + p),
                       reinterpret_cast<const float4*>(x + size_t{p} * kPieceWeights), sum);
  }
  for (unsigned k = piece_count * kPieceWeights + lane(); k < width; k += kWarp) {
    sum = fmaf(L::value(reinterpret_cast<const Stored*>(start)[k]), x[k], sum);
  }
  to.write_sum(row, sum);
}

template <class L, class Run>
void multiply_blocks(Device& device, const Matrices& matrices, View in, const Destination& to) {
  const size_t vectors = in.tokens * in.heads;
  const size_t run_count = in.width / kRunWeights;
  const std::shared_ptr<uint4> inputs = device.scratch<uint4>(vectors * Run::kPieces * run_count);
  launch(device, {divide_up(run_count, kBlockWarps), vectors}, lay_out_kernel<Run>, in,
         inputs.get());
  launch(device,
         {divide_up(matrices.rows, kBlockWarps), vectors,
          sizeof(uint4) * 2 * kBlockWarps * kStagePieces<L>},
         block_product_kernel<L, Run>, matrices, inputs.get(), to);
}

}  // namespace

void multiply_vectors(Device& device, const Matrices& matrices, bool is_exact, View in, View out,
                      std::optional<Gating> gating) {
  const Destination to{out, gating.value_or(Gating{}), gating.has_value()};
  with_layout(
      matrices.type,
      [&]<class L>(L*) {
        launch(device, {divide_up(matrices.rows, kBlockWarps), in.tokens * in.heads},
               float_product_kernel<L>, matrices, in, to);
      },
      [&]<class L>(L*) {
        (is_exact ? multiply_blocks<L, ExactRun> : multiply_blocks<L, RoundedRun>)(device, matrices,
                                                                                   in, to);
      });
}

}  // namespace kconv::gpu
