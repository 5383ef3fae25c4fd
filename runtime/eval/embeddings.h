// A text shows only the embeddings of its own tokens and positions, so those are compared directly.
#pragma once

#include <functional>
#include <random>

#include "convert/models/architecture.h"

namespace kconv {

inline constexpr size_t kSketchWidth = 64;

// Appends the values folded into kSketchWidth sums with random signs. That keeps lengths and
// distances on average (Charikar, Chen and Farach-Colton's count sketch).
void append_sketch(std::span<const float> values, std::mt19937_64& signs, std::vector<float>& out);

// An embedding or a head, with a sketch of each row.
struct SketchedTable {
  static constexpr uint64_t kSliceRows = 32;

  uint64_t slice_count() const { return divide_up(rows, kSliceRows); }
  uint64_t rows_of(uint64_t slice) const { return std::min(kSliceRows, rows - slice * kSliceRows); }

  std::string name;
  uint64_t rows = 0;
  std::function<std::vector<float>(uint64_t slice)> read;
};

// Nothing is read yet. The model's files must outlive the result.
std::vector<SketchedTable> sketch_embeddings(const Model& model);

// The first row that is no nearer to the base's than zeros are, as "row 7 of token_embd.weight".
// No quantization leaves a row that far off.
std::optional<std::string> find_unlike_embedding(std::span<const SketchedTable> tables,
                                                 std::span<const SketchedTable> base);

}  // namespace kconv
