#include "runtime/cpu/float_products.h"

#include <hwy/cache_control.h>

#include "convert/graph/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/float_products.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/row_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// The sums of this many inputs by this many vectors fill the registers.
constexpr size_t kTileInputs = 6;
constexpr size_t kTileVectors = kLanes == 16 ? 4 : 2;
constexpr size_t kTileWidth = kTileVectors * kLanes;

template <size_t kInputs>
HWY_INLINE void combine_tile(Vectors shares, Vectors rows, size_t width, bool adds, Outputs out) {
  Floats sums[kInputs * kTileVectors];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = splat(0);
  for (size_t j = 0; j < rows.count; ++j) {
#pragma GCC unroll 24
    for (size_t n = 0; n < kInputs * kTileVectors; ++n) {
      sums[n] = hn::MulAdd(splat(shares.at(n / kTileVectors)[j]),
                           hn::LoadU(kFloats, rows.at(j) + n % kTileVectors * kLanes), sums[n]);
    }
  }
  // Sums that were live across the calls of a ragged edge would be kept in memory all along.
  alignas(64) std::array<float, kInputs * kTileWidth> tile;
#pragma GCC unroll 24
  for (size_t n = 0; n < kInputs * kTileVectors; ++n) {
    hn::Store(sums[n], kFloats, &tile[n * kLanes]);
  }
  for (size_t i = 0; i < kInputs; ++i) {
    for (size_t k = 0; k < std::min(width, kTileWidth); k += kLanes) {
      const Floats before = adds ? load_some(out.at(i) + k, width - k) : splat(0);
      store_some(before + hn::Load(kFloats, &tile[i * kTileWidth + k]), out.at(i) + k, width - k);
    }
  }
}

// The first kTileWidth of `width` columns.
HWY_NOINLINE void combine_strip(Vectors shares, Vectors rows, size_t width, bool adds,
                                Outputs out) {
  size_t i = 0;
  for (; i + kTileInputs <= shares.count; i += kTileInputs) {
    combine_tile<kTileInputs>(shares.from(i), rows, width, adds, out.from(i));
  }
  for (; i + 2 <= shares.count; i += 2) {
    combine_tile<2>(shares.from(i), rows, width, adds, out.from(i));
  }
  if (i < shares.count) combine_tile<1>(shares.from(i), rows, width, adds, out.from(i));
}

void add_combined_rows_kernel(Vectors shares, Vectors rows, size_t width, Outputs out) {
  for (size_t k = 0; k < width; k += kTileWidth) {
    combine_strip(shares, {rows.data + k, rows.count, rows.stride}, width - k, true,
                  out.from(0, k));
  }
}

// panel[k][j] = rows[j][k] for the first kTileWidth rows, or 0 where there are fewer.
HWY_INLINE void fill_panel(Vectors rows, size_t width, float* panel) {
  for (size_t j = 0; j < kTileWidth; j += kLanes) {
    size_t k = 0;
    for (; j + kLanes <= rows.count && k + 4 <= width; k += 4) {
      transpose_words(reinterpret_cast<const uint8_t*>(rows.at(j) + k), rows.stride * sizeof(float),
                      panel + k * kTileWidth + j, kTileWidth);
    }
    for (; k < width; ++k) {
      float* lanes = panel + k * kTileWidth;
      hn::StoreU(splat(0), kFloats, lanes + j);
      for (size_t row = j; row < std::min(j + kLanes, rows.count); ++row) {
        lanes[row] = rows.at(row)[k];
      }
    }
  }
}

void multiply_rows_kernel(Vectors inputs, Vectors rows, size_t width, Outputs out) {
  // Keeps the panel near the core, and the sums short enough to be accurate.
  constexpr size_t kStep = 256;
  const Scratch panel(kStep * kTileWidth);
  for (size_t j = 0; j < rows.count; j += kTileWidth) {
    for (size_t k = 0; k < width; k += kStep) {
      const size_t count = std::min(kStep, width - k);
      fill_panel({rows.at(j) + k, rows.count - j, rows.stride}, count, panel.floats().data());
      combine_strip({inputs.data + k, inputs.count, inputs.stride},
                    {panel.floats().data(), count, kTileWidth}, rows.count - j, k != 0,
                    out.from(0, j));
    }
  }
}

template <class Element>
HWY_INLINE Floats load_widened(const uint8_t* from) {
  const auto stored = load_lanes(hn::Rebind<Element, FloatTag>(), from);
  if constexpr (std::is_same_v<Element, float>) {
    return stored;
  } else {
    return hn::PromoteTo(kFloats, stored);
  }
}

template <class Element, size_t kRows>
HWY_INLINE void dot_some_rows(const float* input, const uint8_t* rows, size_t row_bytes,
                              size_t width, float* out) {
  Floats sums[kRows];
#pragma GCC unroll 4
  for (Floats& sum : sums) sum = splat(0);
  size_t k = 0;
  for (; k + kLanes <= width; k += kLanes) {
#pragma GCC unroll 4
    for (size_t j = 0; j < kRows; ++j) {
      const uint8_t* at = rows + j * row_bytes + k * sizeof(Element);
      if constexpr (kRows > 1) hwy::Prefetch(at + kRows * row_bytes);
      sums[j] = hn::MulAdd(hn::LoadU(kFloats, input + k), load_widened<Element>(at), sums[j]);
    }
  }
#pragma GCC unroll 4
  for (size_t j = 0; j < kRows; ++j) out[j] = sum_of_lanes(sums[j]);
  for (size_t j = 0; k < width && j < kRows; ++j) {
    std::array<uint8_t, kLanes * sizeof(Element)> last{};
    std::memcpy(last.data(), rows + j * row_bytes + k * sizeof(Element),
                (width - k) * sizeof(Element));
    out[j] += sum_of_lanes(load_some(input + k, width - k) * load_widened<Element>(last.data()));
  }
}

template <class Element>
HWY_INLINE void dot_rows_of(Vectors inputs, const StoredRows& rows, size_t row_bytes, Outputs out) {
  for (size_t j = 0; j < rows.count;) {
    const bool has_four = j + 4 <= rows.count;
    for (size_t i = 0; i < inputs.count; ++i) {
      const uint8_t* first = rows.data + j * row_bytes;
      if (has_four) {
        dot_some_rows<Element, 4>(inputs.at(i), first, row_bytes, rows.width, out.at(i) + j);
      } else {
        dot_some_rows<Element, 1>(inputs.at(i), first, row_bytes, rows.width, out.at(i) + j);
      }
    }
    j += has_four ? 4 : 1;
  }
}

void dot_rows_kernel(Vectors inputs, const StoredRows& rows, size_t row_bytes, Outputs out) {
  if (rows.codec == kF16) {
    dot_rows_of<hwy::float16_t>(inputs, rows, row_bytes, out);
  } else if (rows.codec == kBF16) {
    dot_rows_of<hwy::bfloat16_t>(inputs, rows, row_bytes, out);
  } else {
    dot_rows_of<float>(inputs, rows, row_bytes, out);
  }
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(multiply_rows_kernel);
HWY_EXPORT(dot_rows_kernel);
HWY_EXPORT(add_combined_rows_kernel);

void multiply_rows(Vectors inputs, Vectors rows, size_t width, Outputs out) {
  HWY_DYNAMIC_DISPATCH(multiply_rows_kernel)(inputs, rows, width, out);
}

void dot_rows(Vectors inputs, const StoredRows& rows, Outputs out) {
  HWY_DYNAMIC_DISPATCH(dot_rows_kernel)(inputs, rows, rows.row_bytes(), out);
}

void dot_rows(Vectors inputs, Vectors rows, size_t width, Outputs out) {
  const StoredRows stored{kF32, reinterpret_cast<const uint8_t*>(rows.data), rows.count, width};
  HWY_DYNAMIC_DISPATCH(dot_rows_kernel)(inputs, stored, rows.stride * sizeof(float), out);
}

void add_combined_rows(Vectors shares, Vectors rows, size_t width, Outputs out) {
  HWY_DYNAMIC_DISPATCH(add_combined_rows_kernel)(shares, rows, width, out);
}

}  // namespace kconv
#endif
