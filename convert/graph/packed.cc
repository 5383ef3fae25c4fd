#include "convert/graph/packed.h"

#include <algorithm>

#include "convert/graph/leaves.h"
#include "convert/graph/scratch.h"
#include "quant/error.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

constexpr uint8_t kE8M0NotANumber = 255;

// `first` is the index of `exponents` within the whole of `scales`.
void check_exponents(const StoredTensor& scales, uint64_t first, Bytes exponents) {
  const void* found = std::memchr(exponents.data(), kE8M0NotANumber, exponents.size());
  if (found == nullptr) return;
  const uint64_t index = first + (static_cast<const uint8_t*>(found) - exponents.data());
  fail_input("{} holds NaN at row {}, column {}; download this file again",
             origin_of(scales.name, scales.data), index / scales.shape[1], index % scales.shape[1]);
}

// A plane of E8M0 scales, to be copied.
class Exponents final : public Tensor {
 public:
  explicit Exponents(const StoredTensor& scales)
      : Tensor({scales.data.size_bytes}), scales_(scales) {}

  const Codec& exact_codec() const override { return kRawBytes; }
  bool yields(const Codec& codec) const override { return codec == kRawBytes; }
  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    reads.push_back(scales_.data.part(tile.first_column, tile.column_count));
  }
  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& context,
            MutableBytes out) const override {
    const Bytes stored =
        context.source.view(scales_.data.part(tile.first_column, tile.column_count));
    check_exponents(scales_, tile.first_column, stored);
    std::copy(stored.begin(), stored.end(), out.begin());
  }
  std::string describe(const Tile& /*tile*/) const override {
    return fmt::format("e8m0({})", scales_.name);
  }
  std::string origin(uint64_t /*row*/) const override {
    return origin_of(scales_.name, scales_.data);
  }

 private:
  const StoredTensor& scales_;
};

class Packed : public Tensor {
 public:
  Packed(NibbleKind kind, const StoredTensor& codes, const StoredTensor& scales)
      : Tensor({codes.shape[0], codes.shape[1] * codes.dtype->bits / 4}),
        kind_(kind),
        codes_(codes),
        scales_(scales) {}

  bool yields(const Codec& codec) const final {
    return codec == kF32 || codec == kBF16 || codec == exact_codec();
  }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    for_each_part(tile, [&](const Part& part) {
      reads.push_back(part.codes);
      reads.push_back(part.scales);
    });
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    for_each_part(tile, [&](const Part& part) {
      const Bytes codes = context.source.view(part.codes);
      const Bytes stored = context.source.view(part.scales);
      const Scratch scales(codes.size() / kRunCodeBytes);
      const std::span<float> group_scales = scales.floats().first(stored.size() / scale_bytes());
      decode_scales(part.first_weight / group(), stored, group_scales);
      spread(part, scales.floats());

      const MutableBytes to =
          out.subspan(codec.bytes_for(part.weights_before), codec.bytes_for(2 * codes.size()));
      if (!codec.is_float()) {
        repack(codes, stored, scales.floats(), context, to);
        return;
      }
      unpack(codes, scales.floats(), codec, to);
      // No code is larger than 8, so only a huge scale can overflow.
      if (find_beyond(scales.floats(), kLargestF16 / 8) && find_non_finite(codec, to)) {
        fail_input("{} has a scale that makes a weight infinite; download this file again",
                   origin(0));
      }
    });
  }

  std::string describe(const Tile& /*tile*/) const final {
    return fmt::format("{}({},{},{},{})", kind_ == NibbleKind::kInt4 ? "int4" : "mxfp4",
                       codes_.name, to_string(shape()), scales_.dtype->name, group());
  }
  std::string origin(uint64_t /*row*/) const final { return origin_of(scales_.name, scales_.data); }
  Position origin_position(const Position& position) const final {
    return {position.row, position.column / group()};
  }

  std::vector<NamedTensor> planes() const final {
    return {{codes_.name, stored_bytes(codes_.name, codes_.data)}, {scales_.name, scale_plane()}};
  }

 protected:
  const StoredTensor& scale_tensor() const { return scales_; }

  // `first` is the index of `stored` within the whole plane.
  virtual void decode_scales(uint64_t first, Bytes stored, std::span<float> scales) const = 0;
  virtual TensorPtr scale_plane() const = 0;
  // Here and below, `scales` has one value for each run of 32 weights.
  virtual void repack(Bytes codes, Bytes stored, std::span<const float> scales,
                      ReadContext& context, MutableBytes out) const = 0;
  virtual void unpack(Bytes codes, std::span<const float> scales, const Codec& codec,
                      MutableBytes out) const {
    (codec == kF32 ? unpack_to_f32 : unpack_to_bf16)(kind_, codes, scales, out);
  }

 private:
  // Consecutive weights.
  struct Part {
    uint64_t first_weight;
    uint64_t weights_before;  // in the tile
    Extent codes;
    Extent scales;
  };

  uint64_t group() const { return columns() / scales_.shape[1]; }
  uint64_t scale_bytes() const { return scales_.dtype->bits / 8; }

  template <class Use>
  void for_each_part(const Tile& tile, Use use) const {
    for_each_run(codes_.data, columns(), 2, 1, tile, [&](const Extent& codes, uint64_t before) {
      const uint64_t first = 2 * (codes.offset_bytes - codes_.data.offset_bytes);
      const uint64_t groups = divide_up(first + 2 * codes.size_bytes, group()) - first / group();
      use(Part{first, before, codes,
               scales_.data.part(first / group() * scale_bytes(), groups * scale_bytes())});
    });
  }

  // Turns a scale for each group, at the front of `scales`, into one for each run.
  void spread(const Part& part, std::span<float> scales) const {
    const uint64_t runs_per_group = group() / kRunWeights;
    if (runs_per_group == 1) return;
    const uint64_t skipped = part.first_weight % group() / kRunWeights;
    for (size_t run = scales.size(); run-- > 0;) {
      scales[run] = scales[(skipped + run) / runs_per_group];
    }
  }

  NibbleKind kind_;
  const StoredTensor& codes_;
  const StoredTensor& scales_;
};

class Int4 final : public Packed {
 public:
  Int4(const StoredTensor& codes, const StoredTensor& scales, const StoredTensor* stated_shape)
      : Packed(NibbleKind::kInt4, codes, scales), stated_shape_(stated_shape) {}

  const Codec& exact_codec() const override { return kQ4_0; }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    Packed::list_reads(tile, reads);
    if (checks_shape(tile)) reads.push_back(stated_shape_->data);
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    if (checks_shape(tile)) check_shape(context.source.view(stated_shape_->data));
    Packed::read(tile, codec, context, out);
  }

 private:
  const Codec& scale_codec() const { return *scale_tensor().dtype->codec; }

  // Reading these while planning would cost a seek for each of Kimi K2's 69,120 modules.
  bool checks_shape(const Tile& tile) const {
    return stated_shape_ != nullptr && tile.first_row == 0;
  }

  void check_shape(Bytes stored) const {
    const Shape stated = parse_stated_shape(stored);
    if (stated == shape()) return;
    fail_input("{} says {}, but the codes and scales make {}; download this file again",
               origin_of(stated_shape_->name, stated_shape_->data), to_string(stated),
               to_string(shape()));
  }

  void decode_scales(uint64_t first, Bytes stored, std::span<float> scales) const override {
    if (const std::optional<size_t> at = find_non_finite(scale_codec(), stored)) {
      const uint64_t groups = scale_tensor().shape[1];
      fail_input("{} holds NaN or infinity at row {}, column {}; download this file again",
                 origin(0), (first + *at) / groups, (first + *at) % groups);
    }
    scale_codec().decode(stored, scales);
  }

  TensorPtr scale_plane() const override {
    const StoredTensor& scales = scale_tensor();
    return stored_tensor(scales.name, scale_codec(), scales.shape, scales.data);
  }

  // The packing library multiplies in the scales' type, so with F16 scales BF16 is rounded twice.
  void unpack(Bytes codes, std::span<const float> scales, const Codec& codec,
              MutableBytes out) const override {
    if (codec != kBF16 || scale_codec() != kF16) {
      Packed::unpack(codes, scales, codec, out);
      return;
    }
    const Scratch values(2 * codes.size());
    Packed::unpack(codes, scales, kF32, values.bytes());
    kF16.encode(values.floats(), out);
    kF16.decode(out, values.floats());
    kBF16.encode(values.floats(), out);
  }

  void repack(Bytes codes, Bytes /*stored*/, std::span<const float> scales, ReadContext& context,
              MutableBytes out) const override {
    if (const std::optional<size_t> at = find_beyond(scales, kF16.limit)) {
      fail_input("{} holds {}, which is too large for a Q4_0 scale; use --type BF16", origin(0),
                 scales[*at]);
    }
    const Scratch narrow(scales.size());
    const Scratch widened(scales.size());
    const MutableBytes halves = narrow.bytes().first(kF16.bytes_for(scales.size()));
    kF16.encode(scales, halves);
    kF16.decode(halves, widened.floats());
    if (std::memcmp(scales.data(), widened.floats().data(), scales.size_bytes()) != 0) {
      for (size_t i = 0; i < scales.size(); ++i) {
        context.inexact_scales += scales[i] != widened.floats()[i] ? 1 : 0;
      }
    }
    repack_to_blocks(codes, halves, kF16.block_bytes, out);
  }

  const StoredTensor* stated_shape_;
};

class Mxfp4 final : public Packed {
 public:
  Mxfp4(const StoredTensor& codes, const StoredTensor& scales)
      : Packed(NibbleKind::kE2M1, codes, scales) {}

  const Codec& exact_codec() const override { return kMXFP4; }

 private:
  void decode_scales(uint64_t first, Bytes stored, std::span<float> scales) const override {
    check_exponents(scale_tensor(), first, stored);
    decode_e8m0(stored, scales);
  }

  TensorPtr scale_plane() const override { return std::make_shared<Exponents>(scale_tensor()); }

  void repack(Bytes codes, Bytes stored, std::span<const float> /*scales*/,
              ReadContext& /*context*/, MutableBytes out) const override {
    repack_to_blocks(codes, stored, 1, out);
  }
};

}  // namespace

Shape parse_stated_shape(Bytes stored) {
  Shape stated(2);
  const size_t each_bytes = stored.size() / 2;
  for (size_t i = 0; i < 2; ++i) std::memcpy(&stated[i], &stored[i * each_bytes], each_bytes);
  return stated;
}

TensorPtr packed_int4(const StoredTensor& codes, const StoredTensor& scales,
                      const StoredTensor* stated_shape) {
  return std::make_shared<Int4>(codes, scales, stated_shape);
}

TensorPtr packed_mxfp4(const StoredTensor& codes, const StoredTensor& scales) {
  return std::make_shared<Mxfp4>(codes, scales);
}

}  // namespace kconv
