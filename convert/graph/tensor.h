// Lazy tensors: a shape now, and any tile of the values on demand.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "formats/io/input_file.h"
#include "formats/shape.h"
#include "quant/codec.h"
#include "quant/distortion.h"

namespace kconv {

// A rectangle of a tensor seen as a matrix: the last dimension by all the others.
struct Tile {
  uint64_t first_row = 0;
  uint64_t row_count = 0;
  uint64_t first_column = 0;
  uint64_t column_count = 0;

  uint64_t end_row() const { return first_row + row_count; }
  uint64_t weights() const { return row_count * column_count; }
  Tile with_rows(uint64_t first, uint64_t count) const {
    return {first, count, first_column, column_count};
  }
};

// Tiles start at a multiple of this many columns, and end at one or with the row. Those of a tensor
// that is stored in larger blocks, or read as such, keep to the blocks, as cut_tile() does.
inline constexpr uint64_t kColumnStep = 32;

struct Position {
  uint64_t row;
  uint64_t column;
};

// Where leaves get their bytes: a buffer that was read ahead, or a mapping.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  virtual Bytes view(const Extent& extent) const = 0;
};

// Serves any extent by mapping its file.
class MappedSource final : public ByteSource {
 public:
  Bytes view(const Extent& extent) const override {
    return extent.input->file->map().subspan(extent.offset_bytes, extent.size_bytes);
  }
};

// Reads what is asked for and holds it until it is destroyed, whereas a mapping would keep the
// pages resident. Not thread-safe.
class FetchingSource final : public ByteSource {
 public:
  Bytes view(const Extent& extent) const override;

 private:
  // By file, offset and size. Some tensors view the same bytes again and again.
  mutable std::map<std::tuple<const InputFile*, uint64_t, uint64_t>, std::unique_ptr<uint8_t[]>>
      fetched_;
};

// One per thread.
struct ReadContext {
  const ByteSource& source;
  uint64_t inexact_scales = 0;  // scales that a repack had to round
  bool rounds_to_zero = false;  // whether such a scale may become 0, as one of an encoder does
};

struct Coding;
class Tensor;
using TensorPtr = std::shared_ptr<const Tensor>;

struct NamedTensor {
  std::string name;
  TensorPtr tensor;
};

// Values as blocks times a factor, of which there is one for each matrix.
struct Factored {
  TensorPtr blocks;
  TensorPtr factors;
};

// Immutable, and so safe to share between threads. The model's files must outlive it.
class Tensor {
 public:
  explicit Tensor(Shape shape) : shape_(std::move(shape)) {}
  virtual ~Tensor() = default;

  const Shape& shape() const { return shape_; }
  uint64_t columns() const { return shape_.empty() ? 1 : shape_.back(); }
  uint64_t rows() const { return columns() == 0 ? 0 : element_count(shape_) / columns(); }
  Tile whole() const { return {0, rows(), 0, columns()}; }

  // The smallest type that holds these values.
  virtual const Codec& exact_codec() const = 0;
  // The same, unless that is F32 only to hold products that the model itself rounds.
  virtual const Codec& native_codec() const { return exact_codec(); }
  // The smallest other type that keeps the codes too, or null. It is for where the native type has
  // no room.
  const Codec* smaller_repack() const {
    for (const Codec* type : {&kQ2_0, &kQ2_K, &kQ3_K, &kQ4_K, &kQ4_1, &kQ5_K, &kQ5_1, &kQ6_K}) {
      const bool divides = columns() % type->block_weights == 0;
      if (!divides || !yields(*type)) continue;
      if (type->bytes_for(columns()) < native_codec().bytes_for(columns())) return type;
    }
    return nullptr;
  }
  // For NVFP4 and F8_E4M3, which do not hold the scale of the whole matrix.
  virtual std::optional<Factored> factored() const { return std::nullopt; }
  // If one scale serves all of its codes. Reading it as kRawBytes then gives them, a byte each.
  virtual const Coding* uniform_coding() const { return nullptr; }
  // Whether read() gives this type. Every tensor of numbers yields F32.
  virtual bool yields(const Codec& codec) const = 0;
  // Whether reading this type only copies the bytes of a file.
  virtual bool is_stored_as(const Codec& /*codec*/) const { return false; }
  // Whether it is a bound or a mask's value, for which infinity is as good as any number.
  virtual bool may_be_infinite() const { return false; }
  // Appends every extent that reading the tile, or any part of it, will view.
  virtual void list_reads(const Tile& tile, std::vector<Extent>& reads) const = 0;
  // Writes the tile's rows one after another. NaN is an input error, and so is infinity unless
  // may_be_infinite().
  virtual void read(const Tile& tile, const Codec& codec, ReadContext& context,
                    MutableBytes out) const = 0;
  // Says how the tile follows from the bytes that it reads. Plans are compared by this text, so a
  // change of spelling makes finished output look like another plan's.
  virtual std::string describe(const Tile& tile) const = 0;
  // The file and source tensor behind a row, to start an error message with.
  virtual std::string origin(uint64_t row) const = 0;
  // Where in that source tensor a value is.
  virtual Position origin_position(const Position& position) const { return position; }
  // For a packed weight, its codes, its scales and any other parts, as they are stored.
  virtual std::vector<NamedTensor> planes() const { return {}; }

 private:
  Shape shape_;
};

// Reads the tile in any type that it yields or that has an encoder. `importance` and `compensation`
// are as in Rows. If `distortion` is given, the result is decoded again and compared with the
// tensor's values.
void read_as(const Tensor& tensor, const Tile& tile, const Codec& codec, ReadContext& context,
             MutableBytes out, std::span<const float> importance = {},
             Distortion* distortion = nullptr, const Compensation* compensation = nullptr);

// Reads a small tile straight from its files, for a stage that must see a few values.
std::vector<float> fetch_values(const Tensor& tensor, const Tile& tile);

// Cuts a tile into runs of at most `most_weights`, in order: whole rows, or parts of one long row.
// The runs are as even as rows and blocks allow.
std::vector<Tile> cut_tile(const Tile& tile, uint64_t most_weights);

}  // namespace kconv
