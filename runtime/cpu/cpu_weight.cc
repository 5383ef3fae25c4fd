#include "runtime/cpu/cpu_weight.h"

namespace kconv {
namespace {

// A row of a transposed matrix costs many times its own size to read.
bool has_scattered_rows(const Tensor& tensor) {
  std::vector<Extent> reads;
  tensor.list_reads(tensor.whole().with_rows(0, 1), reads);
  uint64_t bytes = 0;
  for (const Extent& read : reads) bytes += read.size_bytes;
  return bytes > kF32.bytes_for(tensor.columns());
}

}  // namespace

CpuWeight::CpuWeight(TensorPtr tensor, const ByteSource& source)
    : tensor_(std::move(tensor)), source_(source) {
  if (tensor_->shape().size() > 1 && !has_scattered_rows(*tensor_)) return;
  kept_.resize(element_count(tensor_->shape()));
  decode(tensor_->whole(), kept_);
}

void CpuWeight::decode(const Tile& tile, std::span<float> out) const {
  ReadContext context{source_};
  tensor_->read(tile, kF32, context, writable_bytes(out.first(tile.weights())));
}

const float* CpuWeight::rows(size_t first, size_t count, std::span<float> space) const {
  if (!kept_.empty()) return &kept_[first * columns()];
  decode(tensor_->whole().with_rows(first, count), space);
  return space.data();
}

}  // namespace kconv
