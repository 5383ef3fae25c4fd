#include "convert/graph/importance.h"

#include <algorithm>
#include <limits>

#include "formats/io/stream_buffer.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Gives vectors in turn, from transfers that leave the page cache alone.
class VectorReader {
 public:
  VectorReader(const Extent& data, uint64_t vector_bytes)
      : rest_(data),
        step_bytes_(std::min(round_up(kMiB, vector_bytes), data.size_bytes)),
        buffer_(step_bytes_ + kStreamAlignment) {}

  void next(std::span<float> vector) {
    if (loaded_.empty()) {
      const MutableBytes bytes =
          buffer_.for_transfer(rest_.offset_bytes, std::min(step_bytes_, rest_.size_bytes));
      rest_.input->file->stream_in(rest_.offset_bytes, bytes);
      rest_ = rest_.part(bytes.size(), rest_.size_bytes - bytes.size());
      loaded_ = bytes;
    }
    decode_f32(loaded_.first(vector.size_bytes()), vector);
    loaded_ = loaded_.subspan(vector.size_bytes());
  }

 private:
  Extent rest_;
  uint64_t step_bytes_;
  StreamBuffer buffer_;
  Bytes loaded_;
};

void check_means(std::string_view name, const Extent& data, uint64_t matrix,
                 std::span<const float> sums, float scale) {
  const auto wrong = std::ranges::find_if_not(sums, [&](float sum) {
    return sum >= 0 && sum * scale <= std::numeric_limits<float>::max();
  });
  if (wrong == sums.end()) return;
  fail_input(
      "{}: entry \"{}\" holds {} at row {}, column {}, which is no sum of squares; make the "
      "importance matrix again",
      data.input->path, name, *wrong, matrix, wrong - sums.begin());
}

bool all_are(std::span<const float> sums, float value) {
  return std::ranges::all_of(sums, [&](float sum) { return sum == value; });
}

}  // namespace

Importance::Importance(std::string_view name, const ImatrixEntry& entry, const Tensor& tensor,
                       float ridge)
    : sums_(entry.sums),
      columns_(tensor.columns()),
      matrix_rows_(tensor.shape().at(tensor.shape().size() - 2)),
      ridge_(ridge),
      tokens_(entry.counts) {
  const uint64_t matrices = tensor.rows() / matrix_rows_;
  if (sums_.size_bytes != kF32.bytes_for(matrices * columns_) ||
      matrices % entry.counts.size() != 0) {
    fail_input(
        "{}: entry \"{}\" has {} values and {} counts, but the tensor needs {} values in {} "
        "vectors; use an importance matrix that was made for this model",
        sums_.input->path, name, sums_.size_bytes / sizeof(float), entry.counts.size(),
        matrices * columns_, matrices);
  }

  VectorReader reader(sums_, kF32.bytes_for(columns_));
  Hasher hasher;
  std::vector<float> sums(columns_);
  std::vector<double> pool(columns_);
  double pooled_count = 0;
  for (uint32_t matrix = 0; matrix < matrices; ++matrix) {
    reader.next(sums);
    hasher.add(writable_bytes(std::span(sums)));
    const float count = entry.counts[matrix / (matrices / entry.counts.size())];
    const float scale = count == 0 ? 0 : 1 / count;
    check_means(name, sums_, matrix, sums, scale);
    // The older format has no count for each expert, and gives one without tokens a mean of 1.
    const bool is_reached =
        count != 0 && !all_are(sums, 0) && (matrices == 1 || !all_are(sums, count));
    scales_.push_back(is_reached ? scale : 0);
    if (!is_reached) {
      unreached_.push_back(matrix);
      continue;
    }
    for (uint64_t column = 0; column < columns_; ++column) pool[column] += sums[column];
    pooled_count += count;
  }
  for (const float count : entry.counts) hasher.add_field(std::bit_cast<uint32_t>(count));
  if (ridge != 0) hasher.add_field(std::bit_cast<uint32_t>(ridge));
  hash_ = hasher.result();

  if (unreached_.empty()) return;
  for (const double sum : pool) {
    pooled_.push_back(pooled_count == 0 ? 1 : static_cast<float>(sum / pooled_count));
  }
}

Importance::Importance(std::vector<float> estimate, const Tensor& tensor)
    : columns_(tensor.columns()),
      matrix_rows_(tensor.rows()),
      scales_{0},
      pooled_(std::move(estimate)),
      hash_(hash_of(writable_bytes(std::span(pooled_)))) {
  require(pooled_.size() == columns_);
}

Extent Importance::sums_of(const Tile& tile) const {
  const uint64_t matrix = tile.first_row / matrix_rows_;
  require(tile.end_row() <= (matrix + 1) * matrix_rows_);
  return sums_.part(kF32.bytes_for(matrix * columns_ + tile.first_column),
                    kF32.bytes_for(tile.column_count));
}

void Importance::list_reads(const Tile& tile, std::vector<Extent>& reads) const {
  if (scales_[tile.first_row / matrix_rows_] != 0) reads.push_back(sums_of(tile));
}

void Importance::read(const Tile& tile, const ByteSource& source, std::span<float> out) const {
  const float scale = scales_[tile.first_row / matrix_rows_];
  if (scale == 0) {
    std::copy_n(&pooled_[tile.first_column], tile.column_count, out.begin());
    return;
  }
  decode_f32(source.view(sums_of(tile)), out);
  for (float& value : out) value = std::min(value * scale + ridge_, kF32.limit);
}

}  // namespace kconv
