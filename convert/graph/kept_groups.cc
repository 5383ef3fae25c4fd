#include "convert/graph/kept_groups.h"

#include <fmt/format.h>

#include "convert/graph/scratch.h"

namespace kconv {
namespace {

class KeptGroups final : public Tensor {
 public:
  KeptGroups(TensorPtr source, CodeForm form, unsigned group_weights, const Codec& scale_type)
      : Tensor(source->shape()),
        source_(std::move(source)),
        form_(form),
        scale_type_(scale_type),
        codecs_(group_codecs(form, group_weights, scale_type)) {}

  const Codec& exact_codec() const override { return source_->exact_codec(); }
  bool yields(const Codec& codec) const override {
    return codec == codecs_.codes || codec == codecs_.scales || source_->yields(codec);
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
    const Scratch space(tile.weights());
    const MutableBytes blocks = space.bytes().first(exact_codec().bytes_for(tile.weights()));
    // read_as() checks the rounded scales here, and must not take `out` for such blocks.
    ReadContext inner{context.source};
    read_as(*source_, tile, exact_codec(), inner, blocks);
    if (codec == codecs_.scales) {
      write_scales(blocks, out);
    } else {
      write_codes(blocks, tile.weights(), out);
    }
  }

  std::string describe(const Tile& tile) const override {
    return fmt::format("kept({})", source_->describe(tile));
  }
  std::string origin(uint64_t row) const override { return source_->origin(row); }

 private:
  // Each block starts with its scale, in F16.
  void write_scales(Bytes blocks, MutableBytes out) const {
    const uint64_t group_bytes = exact_codec().bytes_for(codecs_.scales.block_weights);
    const Scratch scales(blocks.size() / group_bytes);
    for (size_t i = 0; i < scales.floats().size(); ++i) {
      scales.floats()[i] = from_f16(load<uint16_t>(&blocks[i * group_bytes]));
    }
    scale_type_.encode(scales.floats(), out);
  }

  // With a scale of 1, a block decodes to its codes.
  void write_codes(MutableBytes blocks, uint64_t count, MutableBytes out) const {
    for (size_t at = 0; at < blocks.size(); at += exact_codec().block_bytes) {
      store(&blocks[at], to_f16(1));
    }
    const Scratch space(count);
    exact_codec().decode(blocks, space.floats());
    const int offset = form_ == CodeForm::kSignedBytes ? 0 : 1 << (bits_of(form_) - 1);
    const auto code = [&](size_t i) { return static_cast<int>(space.floats()[i]) + offset; };
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] =
          static_cast<uint8_t>(bits_of(form_) == 8 ? code(i) : code(2 * i) | code(2 * i + 1) << 4);
    }
  }

  TensorPtr source_;
  CodeForm form_;
  const Codec& scale_type_;
  GroupCodecs codecs_;
};

}  // namespace

TensorPtr kept_groups(TensorPtr source, CodeForm form, unsigned group_weights,
                      const Codec& scale_type) {
  return std::make_shared<KeptGroups>(std::move(source), form, group_weights, scale_type);
}

}  // namespace kconv
