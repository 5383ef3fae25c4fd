// Rows of any type to F32. Neighbouring threads write neighbouring values.
#include "runtime/cuda/kernels/layouts.cuh"

namespace kconv::gpu {
namespace {

template <class L>
__global__ void decode_floats_kernel(Matrices matrices, size_t first_row, View out) {
  const size_t k = size_t{blockIdx.y} * kBlockThreads + threadIdx.x;
  if (k >= out.width) return;
  const uint8_t* row = matrices.data + (first_row + blockIdx.x) * matrices.row_bytes;
  out.at(blockIdx.x)[k] = L::value(reinterpret_cast<const typename L::Stored*>(row)[k]);
}

template <class L>
__global__ void decode_blocks_kernel(Matrices matrices, size_t first_row, View out) {
  const unsigned first = 4 * (blockIdx.y * kBlockThreads + threadIdx.x);
  if (first >= out.width) return;
  const size_t row = first_row + blockIdx.x;
  const unsigned block = first / L::kWeights;
  const size_t skew = reinterpret_cast<uintptr_t>(matrices.data) % 4;
  const L layout = layout_at<L>(matrices, matrices.data, row, block, matrices.data - skew,
                                skew + row * matrices.row_bytes + size_t{block} * L::kBlockBytes);
  const unsigned i = first % L::kWeights;
  const CodeGrid grid = layout.grid(i / L::kRun * L::kRun);
  const Words codes = layout.codes(i);
  float* to = out.at(blockIdx.x) + first;
  if (is_aligned(to)) {
    *reinterpret_cast<float4*>(to) = {weight_of(grid, codes, 0), weight_of(grid, codes, 1),
                                      weight_of(grid, codes, 2), weight_of(grid, codes, 3)};
    return;
  }
  for (unsigned k = 0; k < 4; ++k) to[k] = weight_of(grid, codes, k);
}

}  // namespace

void decode_rows(const Device& device, const Matrices& matrices, size_t first_row, View out) {
  with_layout(
      matrices.type,
      [&]<class L>(L*) {
        launch(device, {out.tokens, divide_up(out.width, kBlockThreads)}, decode_floats_kernel<L>,
               matrices, first_row, out);
      },
      [&]<class L>(L*) {
        launch(device, {out.tokens, divide_up(out.width / 4, kBlockThreads)},
               decode_blocks_kernel<L>, matrices, first_row, out);
      });
}

}  // namespace kconv::gpu
