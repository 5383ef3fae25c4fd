#include "convert/graph/leaves.h"

#include <algorithm>
#include <cmath>

#include "convert/graph/scratch.h"
#include "formats/hash.h"
#include "quant/error.h"

namespace kconv {
namespace {

// The fill of older attention masks, and the range to which Gemma 4 clips activations.
constexpr auto kBoundEndings = std::to_array<std::string_view>(
    {".masked_bias", ".input_min", ".input_max", ".output_min", ".output_max"});

class Stored final : public Tensor {
 public:
  Stored(std::string_view name, const Codec& codec, Shape shape, const Extent& data, Checks checks)
      : Tensor(std::move(shape)), name_(name), codec_(codec), data_(data), checks_(checks) {}

  const Codec& exact_codec() const override { return codec_; }
  bool yields(const Codec& codec) const override {
    return codec == codec_ || (codec == kF32 && codec_.decode != nullptr);
  }
  bool is_stored_as(const Codec& codec) const override { return codec == codec_; }
  bool may_be_infinite() const override {
    return codec_.is_float() && element_count(shape()) == 1 &&
           std::ranges::any_of(kBoundEndings,
                               [&](std::string_view ending) { return name_.ends_with(ending); });
  }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    runs(tile, [&](const Extent& run, uint64_t) { reads.push_back(run); });
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    runs(tile, [&](const Extent& run, uint64_t weights_before) {
      const Bytes stored = context.source.view(run);
      const MutableBytes to =
          out.subspan(codec.bytes_for(weights_before), codec.bytes_for(weights_in(stored.size())));
      if (codec == codec_) {
        std::copy(stored.begin(), stored.end(), to.begin());
      } else {
        codec_.decode(stored, {reinterpret_cast<float*>(to.data()), weights_in(stored.size())});
      }
      if (const std::optional<size_t> at = find_fault(stored, codec == codec_ ? Bytes() : to)) {
        const uint64_t index = weights_in(run.offset_bytes - data_.offset_bytes) + *at;
        fail_input("{} holds NaN or infinity at row {}, column {}; download this file again",
                   origin(0), index / columns(), index % columns());
      }
    });
  }

  std::string describe(const Tile& /*tile*/) const override {
    return fmt::format("stored({},{},{})", name_, codec_.name, to_string(shape()));
  }
  std::string origin(uint64_t /*row*/) const override { return origin_of(name_, data_); }

 private:
  template <class Use>
  void runs(const Tile& tile, Use use) const {
    require(tile.first_column % codec_.block_weights == 0 &&
            tile.column_count % codec_.block_weights == 0);
    for_each_run(data_, columns(), codec_.block_weights, codec_.block_bytes, tile, use);
  }

  uint64_t weights_in(uint64_t size_bytes) const {
    return size_bytes / codec_.block_bytes * codec_.block_weights;
  }

  // The first weight that is not finite. `decoded` is empty if the values are not at hand.
  std::optional<size_t> find_fault(Bytes stored, Bytes decoded) const {
    if (checks_ == Checks::kNone || codec_.decode == nullptr) return std::nullopt;
    if (may_be_infinite()) {
      float value = 0;
      codec_.decode(stored, {&value, 1});
      if (std::isinf(value)) return std::nullopt;
    }
    if (codec_.is_float()) return find_non_finite(codec_, stored);
    if (checks_ == Checks::kFloats) return std::nullopt;
    // This exponent stands for NaN, but decodes as a number.
    for (size_t at = 0; codec_ == kMXFP4 && at < stored.size(); at += codec_.block_bytes) {
      if (stored[at] == 255) return weights_in(at);
    }
    if (!decoded.empty()) return find_non_finite(kF32, decoded);
    const Scratch values(weights_in(stored.size()));
    codec_.decode(stored, values.floats());
    return find_non_finite(kF32, values.bytes());
  }

  std::string_view name_;
  const Codec& codec_;
  Extent data_;
  Checks checks_;
};

class Literal final : public Tensor {
 public:
  Literal(const Codec& codec, Shape shape, std::string bytes)
      : Tensor(std::move(shape)),
        codec_(codec),
        bytes_(std::move(bytes)),
        hash_(hash_of(bytes_of(bytes_))) {}

  const Codec& exact_codec() const override { return codec_; }
  bool yields(const Codec& codec) const override {
    return codec == codec_ || (codec == kF32 && codec_.decode != nullptr);
  }
  void list_reads(const Tile& /*tile*/, std::vector<Extent>& /*reads*/) const override {}
  void read(const Tile& tile, const Codec& codec, ReadContext& /*context*/,
            MutableBytes out) const override {
    const size_t size_bytes = codec.bytes_for(tile.column_count);
    for (uint64_t row = 0; row < tile.row_count; ++row) {
      const Bytes from = bytes_of(bytes_).subspan(
          codec_.bytes_for((tile.first_row + row) * columns() + tile.first_column),
          codec_.bytes_for(tile.column_count));
      uint8_t* to = out.data() + row * size_bytes;
      if (codec == codec_) {
        std::ranges::copy(from, to);
      } else {
        codec_.decode(from, {reinterpret_cast<float*>(to), tile.column_count});
      }
    }
  }
  std::string describe(const Tile& /*tile*/) const override {
    return fmt::format("literal({})", hash_.hex());
  }
  std::string origin(uint64_t /*row*/) const override { return "a computed tensor"; }

 private:
  const Codec& codec_;
  std::string bytes_;
  Hash hash_;
};

}  // namespace

TensorPtr stored_tensor(std::string_view name, const Codec& codec, Shape shape, const Extent& data,
                        Checks checks) {
  return std::make_shared<Stored>(name, codec, std::move(shape), data, checks);
}

TensorPtr stored_bytes(std::string_view name, const Extent& data) {
  return stored_tensor(name, kRawBytes, {data.size_bytes}, data);
}

TensorPtr literal_tensor(const Codec& codec, Shape shape, std::string bytes) {
  require(bytes.size() == codec.bytes_for(element_count(shape)));
  return std::make_shared<Literal>(codec, std::move(shape), std::move(bytes));
}

TensorPtr literal_bytes(std::string bytes) {
  Shape shape{bytes.size()};
  return literal_tensor(kRawBytes, std::move(shape), std::move(bytes));
}

TensorPtr literal_floats(std::span<const float> values) {
  std::string bytes(values.size_bytes(), '\0');
  kF32.encode(values, writable_bytes(std::span(bytes)));
  return literal_tensor(kF32, {values.size()}, std::move(bytes));
}

std::string origin_of(std::string_view name, const Extent& data) {
  return fmt::format("{}: tensor \"{}\"", data.input->path, name);
}

}  // namespace kconv
