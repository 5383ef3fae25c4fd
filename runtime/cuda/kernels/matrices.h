// Weights on the device, and the kernels that read them. Every function here and in the headers
// beside it only launches work on the device's stream.
#pragma once

#include <optional>

#include "runtime/cuda/device.h"
#include "runtime/layouts/tables.h"
#include "runtime/view.h"

namespace kconv::gpu {

// An expert file keeps a matrix as a plane of four-bit codes, and then a plane of scales.
enum class PlaneScale : uint8_t { kNone, kE8M0, kF16, kBF16 };

struct MatrixType {
  uint32_t id;  // a codec's, unless there are planes
  PlaneScale plane_scale = PlaneScale::kNone;
  uint32_t group_runs = 1;  // runs of 32 weights that share a scale in the plane
  const WordCodebook* codebook = nullptr;
};

// A token's use of an expert.
struct Assignment {
  const uint8_t* expert;
  uint32_t token;
  float weight;
};

// A matrix for each head of some view. Floats start at a multiple of their size, and others of 4
// if their blocks' size is one. Planes start at a multiple of 16.
struct Matrices {
  MatrixType type;
  size_t rows;
  size_t width;
  size_t row_bytes;  // for planes, of the codes
  const uint8_t* data = nullptr;
  // If there are these, each head's matrix is `offset_bytes` into its own expert.
  const Assignment* assignments = nullptr;
  size_t offset_bytes = 0;

  constexpr const uint8_t* matrix(size_t head) const {
    return assignments != nullptr ? assignments[head].expert + offset_bytes
                                  : data + head * rows * row_bytes;
  }
};

// For a few tokens, since each reads the weights anew. Unless `is_exact`, the inputs of blocks are
// rounded to 8 bits in runs of 32. With `gating`, `out` holds the gates, and the products are their
// ups.
void multiply_vectors(Device& device, const Matrices& matrices, bool is_exact, View in, View out,
                      std::optional<Gating> gating = {});

// Each token of `out` gets one row, from `first_row` on. Rows count through all the matrices, which
// have no assignments.
void decode_rows(const Device& device, const Matrices& matrices, size_t first_row, View out);

}  // namespace kconv::gpu
