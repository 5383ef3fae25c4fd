#include "convert/graph/leaves.h"

#include <algorithm>

#include "formats/hash.h"
#include "quant/error.h"

namespace kconv {
namespace {

class Stored final : public Tensor {
 public:
  Stored(std::string_view name, const Codec& codec, Shape shape, const Extent& data)
      : Tensor(std::move(shape)), name_(name), codec_(codec), data_(data) {}

  const Codec& exact_codec() const override { return codec_; }
  bool yields(const Codec& codec) const override {
    return codec == codec_ || (codec == kF32 && codec_.decode != nullptr);
  }
  bool is_stored_as(const Codec& codec) const override { return codec == codec_; }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    runs(tile, [&](const Extent& run, uint64_t) { reads.push_back(run); });
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    runs(tile, [&](const Extent& run, uint64_t weights_before) {
      const Bytes stored = context.source.view(run);
      if (codec_.is_float()) check_finite(run, stored);
      uint8_t* to = &out[codec.bytes_for(weights_before)];
      if (codec == codec_) {
        std::copy(stored.begin(), stored.end(), to);
      } else {
        const uint64_t weights = stored.size() / codec_.block_bytes * codec_.block_weights;
        codec_.decode(stored, {reinterpret_cast<float*>(to), weights});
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
    for_each_run(data_, columns(), codec_.block_weights, codec_.block_bytes, tile, use);
  }

  void check_finite(const Extent& run, Bytes stored) const {
    const std::optional<size_t> at = find_non_finite(codec_, stored);
    if (!at) return;
    const uint64_t index = (run.offset_bytes - data_.offset_bytes) / codec_.block_bytes + *at;
    fail_input("{} holds NaN or infinity at row {}, column {}; download this file again", origin(0),
               index / columns(), index % columns());
  }

  std::string_view name_;
  const Codec& codec_;
  Extent data_;
};

// One row.
class Literal final : public Tensor {
 public:
  Literal(const Codec& codec, std::string bytes)
      : Tensor({bytes.size() / codec.block_bytes}),
        codec_(codec),
        bytes_(std::move(bytes)),
        hash_(hash_of(bytes_of(bytes_))) {}

  const Codec& exact_codec() const override { return codec_; }
  bool yields(const Codec& codec) const override { return codec == codec_; }
  void list_reads(const Tile& /*tile*/, std::vector<Extent>& /*reads*/) const override {}
  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& /*context*/,
            MutableBytes out) const override {
    std::memcpy(out.data(), &bytes_[codec_.bytes_for(tile.first_column)], out.size());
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

TensorPtr stored_tensor(std::string_view name, const Codec& codec, Shape shape,
                        const Extent& data) {
  return std::make_shared<Stored>(name, codec, std::move(shape), data);
}

TensorPtr stored_bytes(std::string_view name, const Extent& data) {
  return stored_tensor(name, kRawBytes, {data.size_bytes}, data);
}

TensorPtr literal_bytes(std::string bytes) {
  return std::make_shared<Literal>(kRawBytes, std::move(bytes));
}

TensorPtr literal_floats(std::span<const float> values) {
  std::string bytes(values.size_bytes(), '\0');
  kF32.encode(values, writable_bytes(std::span(bytes)));
  return std::make_shared<Literal>(kF32, std::move(bytes));
}

std::string origin_of(std::string_view name, const Extent& data) {
  return fmt::format("{}: tensor \"{}\"", data.input->path, name);
}

}  // namespace kconv
