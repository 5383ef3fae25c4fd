#include "runtime/cpu/multiplier.h"

#include "runtime/cpu/block_products.h"

namespace kconv {

void Multiplier::multiply(const CpuWeight& weight, size_t first_matrix, View in, View out) {
  multiplied_bytes_ += weight.codec().bytes_for(in.heads * out.width * in.width);
  widest_row_ = std::max<uint64_t>(widest_row_, in.width);
  std::optional<CpuWeight> decoded;
  if (weight.has_scattered_rows() && !weight.is_kept()) decoded.emplace(weight).keep();
  for_each_slice(in.tokens, [&](size_t first, size_t count) {
    multiply_slice(decoded ? *decoded : weight, first_matrix, in.rows(first, count),
                   out.rows(first, count));
  });
}

// A worker holds its rows as read and as decoded, and the allocator may keep a copy of each.
uint64_t Multiplier::working_bytes() const {
  return workers_.count() * 4 * kF32.bytes_for(kPanelRows * widest_row_);
}

void Multiplier::multiply_slice(const CpuWeight& weight, size_t first_matrix, View in, View out) {
  const BlockProduct block_product = is_exact_ ? nullptr : find_block_product(weight.codec());
  const bool takes_dots = !is_exact_ && in.tokens <= kMostDotInputs;

  const size_t run_count = in.width / RoundedRun::kSize;
  const size_t head_runs = block_product != nullptr ? in.tokens * run_count : 0;
  const Scratch rounded(in.heads * head_runs * sizeof(RoundedRun) / sizeof(float));
  auto* runs = reinterpret_cast<RoundedRun*>(rounded.floats().data());
  if (block_product != nullptr) {
    workers_.for_each_vector(in, [&](size_t token, size_t head) {
      round_inputs(in.at(token, head), {runs + head * head_runs + token * run_count, run_count});
    });
  }

  // Decoded rows should stay in a core's cache, and a task should outweigh its own cost.
  constexpr size_t kTaskProducts = 64 * kKiB;
  const size_t tile_rows = takes_dots && block_product == nullptr ? kPanelRows / 4 : kPanelRows;
  const size_t tiles = divide_up(out.width, tile_rows);
  const size_t step =
      divide_up(kTaskProducts, std::min(tile_rows, out.width) * in.width * in.tokens);
  workers_.run(in.heads * tiles, step, [&](size_t task) {
    const size_t head = task / tiles;
    const size_t first = task % tiles * tile_rows;
    const size_t count = std::min(tile_rows, out.width - first);
    const size_t row = (first_matrix + head) * out.width + first;
    const Vectors inputs{in.at(0, head), in.tokens, in.token_stride};
    const Outputs outputs{out.at(0, head) + first, out.token_stride};
    std::optional<Scratch> space;
    if (block_product != nullptr) {
      block_product(runs + head * head_runs, in.tokens, weight.stored_rows(row, count, space),
                    outputs);
    } else if (takes_dots && weight.codec().is_float()) {
      dot_rows(inputs, weight.stored_rows(row, count, space), outputs);
    } else if (takes_dots) {
      dot_rows(inputs, weight.float_rows(row, count, space), in.width, outputs);
    } else {
      multiply_rows(inputs, weight.float_rows(row, count, space), in.width, outputs);
    }
  });
}

}  // namespace kconv
