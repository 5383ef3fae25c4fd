#include "runtime/cpu/cpu_weight.h"

namespace kconv {
namespace {

std::vector<Extent> reads_of_rows(const Tensor& tensor, size_t first, size_t count) {
  std::vector<Extent> reads;
  tensor.list_reads(tensor.whole().with_rows(first, count), reads);
  return reads;
}

// F8_E4M3 has no products of its own, and is decoded.
const Codec& codec_for_products(const Tensor& tensor) {
  const Codec& exact = tensor.exact_codec();
  return tensor.yields(exact) && (exact.is_float() || exact.has_blocks()) ? exact : kF32;
}

}  // namespace

CpuWeight::CpuWeight(std::string name, TensorPtr tensor, const ByteSource* source)
    : name_(std::move(name)),
      tensor_(std::move(tensor)),
      source_(source),
      codec_(codec_for_products(*tensor_)) {
  uint64_t row_bytes = 0;
  for (const Extent& read : reads_of_rows(*tensor_, 0, 1)) row_bytes += read.size_bytes;
  has_scattered_rows_ = row_bytes > 2 * kF32.bytes_for(tensor_->columns());
  if (source_ != nullptr && tensor_->is_stored_as(codec_)) {
    in_place_ = source_->view(reads_of_rows(*tensor_, 0, tensor_->rows()).at(0));
  }
}

void CpuWeight::read(const Tile& tile, const Codec& codec, MutableBytes out) const {
  const FetchingSource fetching;
  ReadContext context{source_ != nullptr ? *source_ : fetching};
  tensor_->read(tile, codec, context, out.first(codec.bytes_for(tile.weights())));
}

void CpuWeight::keep() {
  kept_.resize(element_count(tensor_->shape()));
  read(tensor_->whole(), kF32, writable_bytes(std::span(kept_)));
}

Vectors CpuWeight::float_rows(size_t first, size_t count, std::optional<Scratch>& space) const {
  const size_t width = tensor_->columns();
  if (is_kept()) return {&kept_[first * width], count, width};
  read(tensor_->whole().with_rows(first, count), kF32, space.emplace(count * width).bytes());
  return {space->floats().data(), count, width};
}

StoredRows CpuWeight::stored_rows(size_t first, size_t count, std::optional<Scratch>& space) const {
  const size_t width = tensor_->columns();
  const size_t row_bytes = codec().bytes_for(width);
  Bytes rest;
  if (is_kept()) {
    rest = {reinterpret_cast<const uint8_t*>(&kept_[first * width]), count * row_bytes};
  } else if (!in_place_.empty()) {
    rest = in_place_.subspan(first * row_bytes);
  } else {
    constexpr size_t kSpareFloats = 8;  // for kernels that read past the last row
    rest = space.emplace(count * row_bytes / sizeof(float) + kSpareFloats).bytes();
    read(tensor_->whole().with_rows(first, count), codec_, space->bytes());
  }
  return {codec(), rest.data(), count, width, rest.data() + rest.size()};
}

void CpuWeight::prefetch(size_t first, size_t count) const {
  if (source_ != nullptr || is_kept()) return;
  for (const Extent& read : reads_of_rows(*tensor_, first, count)) {
    read.input->file->prefetch(read.offset_bytes, read.size_bytes);
  }
}

}  // namespace kconv
