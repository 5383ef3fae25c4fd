// A weight in any source encoding: (code - zero point) * scale. See docs/encodings.md.
#pragma once

#include "convert/graph/tensor.h"
#include "formats/safetensors.h"
#include "quant/codes.h"

namespace kconv {

// A matrix of small integers, packed into the elements of a stored matrix from the low bits up.
struct Fields {
  enum class Order : uint8_t {
    kAlongRows,
    kDownColumns,
    kDownColumnsAwq,  // a word has rows 0, 2, 4, 6, 1, 3, 5, 7
  };

  const StoredTensor* words = nullptr;
  unsigned bits = 8;
  Order order = Order::kAlongRows;
  bool straddles = true;     // if not, a word ends with the bits that make no whole field
  bool is_one_less = false;  // GPTQ's first way of storing zero points

  // How many 32-bit words hold this many fields.
  uint64_t words_for(uint64_t count) const {
    return straddles ? divide_up(count * bits, 32) : divide_up(count, 32 / bits);
  }
};

// The stored tensors must have the shapes that this implies, and outlive the weight.
struct Coding {
  Shape shape;
  CodeKind kind = CodeKind::kUnsigned;
  Fields codes;  // or the weights as floats, which are rounded to signed codes or small floats
  unsigned value_bits = 0;  // of an integer, if fewer than it is stored in

  // Floats, E4M3, or E8M0 by either name: one for each block of each matrix, short at the edges.
  const StoredTensor* scales = nullptr;
  uint64_t block_rows = 1;
  uint64_t block_columns = 1;
  // One for each scale. If I32 they are packed, and count as the codes do. Otherwise, or if absent,
  // they count from the middle of an unsigned code's range.
  Fields zeros;
  // I32: each column's block, in place of column / block_columns. Ignored if it holds a -1.
  const StoredTensor* groups = nullptr;
  // One float, which each scale is multiplied or divided by first.
  const StoredTensor* factor = nullptr;
  bool divides = false;
  // For factored(): floats are rounded by the factor, or by FP8's one scale, but the values leave
  // it out.
  bool is_factor_apart = false;
  bool has_inverse_scales = false;             // which E4M3 codes are divided by
  const StoredTensor* stated_shape = nullptr;  // only for planes()

  // If set, it gives the codes, as uniform_coding() says, and `codes` only tells their form.
  TensorPtr moved_codes;

  // What the config says, or a sample shows. They decide the block type, and a repack checks them.
  bool is_symmetric = true;
  bool is_reordered = false;
  bool has_smaller_repacks = false;  // version 0.1.0 rounded such weights again

  unsigned integer_bits() const { return value_bits != 0 ? value_bits : codes.bits; }
  // The stored tensors, with the codes and the scales first.
  std::vector<const StoredTensor*> parts() const;
};

TensorPtr coded_tensor(Coding coding);

// As transpose(), but a weight with one scale keeps its codes, and so can still be repacked.
TensorPtr transpose_weight(TensorPtr weight);

}  // namespace kconv
