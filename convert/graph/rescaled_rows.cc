#include "convert/graph/rescaled_rows.h"

#include <algorithm>
#include <cmath>

#include "convert/graph/computed.h"
#include "convert/graph/leaves.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Where a block has the F16 numbers that all of its values are proportional to.
struct ScalePlace {
  const Codec* codec;
  size_t offset_bytes;
  size_t count;
};

constexpr std::array<ScalePlace, 11> kScalePlaces{{{&kQ2_0, 0, 1},
                                                   {&kQ4_0, 0, 1},
                                                   {&kQ5_0, 0, 1},
                                                   {&kQ8_0, 0, 1},
                                                   {&kQ4_1, 0, 2},
                                                   {&kQ5_1, 0, 2},
                                                   {&kQ2_K, 80, 2},
                                                   {&kQ3_K, 108, 1},
                                                   {&kQ4_K, 0, 2},
                                                   {&kQ5_K, 0, 2},
                                                   {&kQ6_K, 208, 1}}};

const ScalePlace* scale_place_of(const Codec& codec) {
  const auto* found = std::ranges::find_if(
      kScalePlaces, [&](const ScalePlace& place) { return *place.codec == codec; });
  return found != kScalePlaces.end() ? found : nullptr;
}

class RescaledRows final : public Tensor {
 public:
  RescaledRows(TensorPtr source, std::vector<float> factors)
      : Tensor(source->shape()),
        source_(std::move(source)),
        factors_(std::move(factors)),
        floats_(multiplied_out({source_, literal_floats(factors_)})) {}

  const Codec& exact_codec() const override {
    return yields(source_->exact_codec()) ? source_->exact_codec() : kF32;
  }
  bool yields(const Codec& codec) const override {
    return codec == kF32 || (scale_place_of(codec) != nullptr && source_->yields(codec));
  }
  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    floats_->list_reads(tile, reads);
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    const ScalePlace* place = scale_place_of(codec);
    if (place == nullptr) return floats_->read(tile, codec, context, out);
    source_->read(tile, codec, context, out);
    for (size_t start = 0; start < out.size(); start += codec.block_bytes) {
      const uint64_t row = tile.first_row + start / codec.bytes_for(tile.column_count);
      for (size_t i = 0; i < place->count; ++i) {
        uint8_t* stored = &out[start + place->offset_bytes + 2 * i];
        const float scale =
            from_f16(load<uint16_t>(stored)) * factors_[row * factors_.size() / rows()];
        if (std::abs(scale) > kF16.limit) {
          fail_input("{} gets a scale that is too large for {}; use --type BF16", origin(row),
                     codec.name);
        }
        store(stored, to_f16(scale));
        context.inexact_scales += from_f16(to_f16(scale)) != scale ? 1 : 0;
      }
    }
  }

  std::string describe(const Tile& tile) const override { return floats_->describe(tile); }
  std::string origin(uint64_t row) const override { return source_->origin(row); }

 private:
  TensorPtr source_;
  std::vector<float> factors_;
  TensorPtr floats_;
};

}  // namespace

TensorPtr rescale_rows(TensorPtr source, std::vector<float> factors) {
  return std::make_shared<RescaledRows>(std::move(source), std::move(factors));
}

}  // namespace kconv
