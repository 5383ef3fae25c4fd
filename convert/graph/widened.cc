#include "convert/graph/widened.h"

#include <algorithm>

#include "convert/graph/scratch.h"
#include "quant/codes.h"
#include "quant/error.h"

namespace kconv {
namespace {

class Widened final : public Tensor {
 public:
  Widened(TensorPtr source, const Codec& wide, const Codec& native)
      : Tensor(source->shape()), source_(std::move(source)), wide_(wide), native_(native) {}

  const Codec& exact_codec() const override { return wide_; }
  const Codec& native_codec() const override { return native_; }
  bool yields(const Codec& codec) const override {
    return codec == wide_ || source_->yields(codec);
  }
  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    source_->list_reads(tile, reads);
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    if (source_->yields(codec)) {
      source_->read(tile, codec, context, out);
      return;
    }
    const uint64_t row_bytes = wide_.bytes_for(tile.column_count);
    for (uint64_t row = 0; row < tile.row_count; ++row) {
      widen_row(tile.with_rows(tile.first_row + row, 1), context,
                out.subspan(row * row_bytes, row_bytes));
    }
  }

  std::string describe(const Tile& tile) const override { return source_->describe(tile); }
  std::string origin(uint64_t row) const override { return source_->origin(row); }
  Position origin_position(const Position& position) const override {
    return source_->origin_position(position);
  }

 private:
  // Each block starts with its scale, in F16. With a scale of 1, it decodes to its codes.
  void widen_row(const Tile& row, ReadContext& context, MutableBytes out) const {
    const Codec& narrow = source_->exact_codec();
    const Scratch space(row.column_count);
    const Scratch values(row.column_count);
    const Scratch scales(row.column_count / narrow.block_weights);
    const Scratch zeros(scales.floats().size());
    const MutableBytes blocks = space.bytes().first(narrow.bytes_for(row.column_count));
    source_->read(row, narrow, context, blocks);
    for (size_t i = 0; i < scales.floats().size(); ++i) {
      scales.floats()[i] = from_f16(load<uint16_t>(&blocks[i * narrow.block_bytes]));
      store(&blocks[i * narrow.block_bytes], to_f16(1));
    }
    narrow.decode(blocks, values.floats());
    const MutableBytes codes = space.bytes().first(row.column_count);
    std::ranges::transform(values.floats(), codes.begin(),
                           [](float code) { return static_cast<int8_t>(code); });
    std::ranges::fill(zeros.floats(), 0);
    require(repack_codes(CodeKind::kSigned, codes,
                         {scales.floats(), zeros.floats(), narrow.block_weights},
                         wide_.block_bytes / 4, out));
  }

  TensorPtr source_;
  const Codec& wide_;
  const Codec& native_;
};

}  // namespace

std::vector<TensorPtr> widened_alike(std::vector<TensorPtr> tensors) {
  const auto repacks = [](const TensorPtr& tensor) {
    const Codec& own = tensor->exact_codec();
    return own == kQ4_0 || own == kQ5_0 || own == kQ8_0;
  };
  const TensorPtr widest = std::ranges::max(tensors, {}, [](const TensorPtr& tensor) {
    return tensor->exact_codec().bytes_for(tensor->columns());
  });
  const bool is_rounded = widest->native_codec() != widest->exact_codec();
  if (!repacks(widest) && !is_rounded) return tensors;
  for (TensorPtr& tensor : tensors) {
    if (!repacks(tensor) || tensor->exact_codec() == widest->exact_codec()) continue;
    tensor = std::make_shared<Widened>(tensor, widest->exact_codec(), widest->native_codec());
  }
  return tensors;
}

}  // namespace kconv
