#include "convert/graph/computed.h"

#include <cmath>

#include "convert/graph/leaves.h"
#include "convert/graph/scratch.h"
#include "formats/digests.h"
#include "quant/error.h"

namespace kconv {
namespace {

class Elementwise final : public Tensor {
 public:
  using Formula = float (*)(float first, float last);

  // Takes one or two operands.
  Elementwise(std::string_view name, Formula formula, std::vector<TensorPtr> operands,
              uint64_t size)
      : Tensor({size}), name_(name), formula_(formula), operands_(std::move(operands)) {}

  const Codec& exact_codec() const override { return kF32; }
  bool yields(const Codec& codec) const override { return codec == kF32; }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    for (const TensorPtr& operand : operands_) operand->list_reads(tile, reads);
  }

  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& context,
            MutableBytes out) const override {
    const Scratch first(tile.weights());
    const Scratch last(tile.weights());
    operands_.front()->read(tile, kF32, context, first.bytes());
    operands_.back()->read(tile, kF32, context, last.bytes());
    for (size_t i = 0; i < tile.weights(); ++i) {
      const float value = formula_(first.floats()[i], last.floats()[i]);
      if (!std::isfinite(value)) {
        fail_input("{} holds {}, which makes its {} infinite; download this file again", origin(0),
                   first.floats()[i], name_);
      }
      store(&out[kF32.bytes_for(i)], value);
    }
  }

  std::string describe(const Tile& tile) const override {
    std::string text = fmt::format("{}(", name_);
    for (const TensorPtr& operand : operands_) text += operand->describe(tile);
    return text + ")";
  }
  std::string origin(uint64_t row) const override { return operands_.front()->origin(row); }

 private:
  std::string_view name_;
  Formula formula_;
  std::vector<TensorPtr> operands_;
};

class Scaled final : public Tensor {
 public:
  explicit Scaled(Factored parts) : Tensor(parts.blocks->shape()), parts_(std::move(parts)) {}

  const Codec& exact_codec() const override { return kF32; }
  bool yields(const Codec& codec) const override { return codec == kF32; }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    parts_.blocks->list_reads(tile, reads);
    parts_.factors->list_reads(parts_.factors->whole(), reads);
  }

  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& context,
            MutableBytes out) const override {
    const Scratch factors(parts_.factors->columns());
    parts_.factors->read(parts_.factors->whole(), kF32, context, factors.bytes());
    parts_.blocks->read(tile, kF32, context, out);
    auto* value = reinterpret_cast<float*>(out.data());
    for (uint64_t row = tile.first_row; row < tile.end_row(); ++row) {
      const float factor = factors.floats()[row / (rows() / factors.floats().size())];
      for (uint64_t column = 0; column < tile.column_count; ++column) *value++ *= factor;
    }
  }

  std::string describe(const Tile& tile) const override {
    return fmt::format("scaled({}{})", parts_.blocks->describe(tile),
                       parts_.factors->describe(parts_.factors->whole()));
  }
  std::string origin(uint64_t row) const override { return parts_.blocks->origin(row); }

 private:
  Factored parts_;
};

class Sha256Digits final : public Tensor {
 public:
  Sha256Digits(std::string_view name, const Extent& data)
      : Tensor({kSha256Digits}), name_(name), data_(data) {}

  const Codec& exact_codec() const override { return kRawBytes; }
  bool yields(const Codec& codec) const override { return codec == kRawBytes; }
  void list_reads(const Tile& /*tile*/, std::vector<Extent>& reads) const override {
    reads.push_back(data_);
  }
  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& context,
            MutableBytes out) const override {
    std::memcpy(out.data(), &sha256_hex(context.source.view(data_))[tile.first_column], out.size());
  }
  std::string describe(const Tile& /*tile*/) const override {
    return fmt::format("sha256({})", name_);
  }
  std::string origin(uint64_t /*row*/) const override { return origin_of(name_, data_); }

 private:
  std::string_view name_;
  Extent data_;
};

}  // namespace

TensorPtr elementwise_product(TensorPtr a, TensorPtr b) {
  const uint64_t size = a->columns();
  return std::make_shared<Elementwise>(
      "product", [](float x, float y) { return x * y; }, std::vector{std::move(a), std::move(b)},
      size);
}

// In double precision, so that C libraries agree on the float that results.
TensorPtr negated_exponential(TensorPtr vector, uint64_t size) {
  const auto formula = [](float x, float) { return static_cast<float>(-std::exp(double{x})); };
  return std::make_shared<Elementwise>("exponential", formula, std::vector{std::move(vector)},
                                       size);
}

TensorPtr reciprocal(TensorPtr vector) {
  const uint64_t size = vector->columns();
  return std::make_shared<Elementwise>(
      "reciprocal", [](float x, float) { return 1 / x; }, std::vector{std::move(vector)}, size);
}

TensorPtr multiplied_out(Factored parts) { return std::make_shared<Scaled>(std::move(parts)); }

TensorPtr sha256_digits(std::string_view name, const Extent& data) {
  return std::make_shared<Sha256Digits>(name, data);
}

}  // namespace kconv
