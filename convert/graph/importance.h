#pragma once

#include "convert/graph/tensor.h"
#include "formats/hash.h"
#include "formats/imatrix.h"

namespace kconv {

// How much each column of a tensor counts, with a vector for each of its matrices. Like a tensor it
// reads on demand, is safe to share between threads, and must not outlive its file.
class Importance {
 public:
  // Reads the entry through once, and refuses one of the wrong length or with impossible values.
  // `ridge` is added to every column's.
  Importance(std::string_view name, const ImatrixEntry& entry, const Tensor& tensor,
             float ridge = 0);
  // An estimate for all the rows of a tensor that has no entry.
  Importance(std::vector<float> estimate, const Tensor& tensor);

  bool is_estimate() const { return sums_.input == nullptr; }
  // No tile may span two matrices.
  uint64_t matrix_rows() const { return matrix_rows_; }
  // The matrices that calibration never reached. They get the statistics of the others, pooled, or
  // if there are no others an equal importance for every column.
  const std::vector<uint32_t>& unreached() const { return unreached_; }
  bool is_uniform() const { return unreached_.size() == scales_.size(); }
  // How many reached each matrix, or all of them together. Empty for an estimate.
  const std::vector<float>& tokens() const { return tokens_; }
  // Of everything that read() depends on.
  const Hash& hash() const { return hash_; }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const;
  // The mean square of the input of each of the tile's columns.
  void read(const Tile& tile, const ByteSource& source, std::span<float> out) const;

 private:
  Extent sums_of(const Tile& tile) const;

  Extent sums_;
  uint64_t columns_;
  uint64_t matrix_rows_;
  float ridge_ = 0;
  std::vector<float> tokens_;
  std::vector<float> scales_;  // from each matrix's sums to its means; 0 if it was not reached
  std::vector<uint32_t> unreached_;
  std::vector<float> pooled_;
  Hash hash_;
};

}  // namespace kconv
