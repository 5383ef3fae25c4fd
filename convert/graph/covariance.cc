#include "convert/graph/covariance.h"

#include "formats/io/stream_buffer.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Raised whenever compensated rounding changes its output, as a Codec's revision is.
constexpr uint64_t kCompensationRevision = 1;

}  // namespace

Covariance::Covariance(const CovarianceEntry& entry, uint64_t columns, float ridge,
                       std::shared_ptr<CompensationCache> cache)
    : entry_(entry), bands_{columns, entry.band_columns}, ridge_(ridge), cache_(std::move(cache)) {
  cache_->expect(bands_.floats());
}

void Covariance::check_fit(std::string_view name, const Tensor& tensor) const {
  const uint64_t matrices = tensor.rows() / tensor.shape()[tensor.shape().size() - 2];
  const uint64_t own = entry_.tokens.size();
  if (tensor.columns() == bands_.columns && (own == 1 || own == matrices) &&
      bands_.band_columns % Bands::step_for(bands_.columns) == 0 &&
      entry_.sums.size_bytes == kF32.bytes_for(own * bands_.floats())) {
    return;
  }
  fail_input(
      "{}: covariance \"{}\" does not fit tensor \"{}\", which is {}; use an importance matrix "
      "that was made for this model",
      entry_.sums.input->path, entry_.name, name, to_string(tensor.shape()));
}

std::vector<float> Covariance::read(uint64_t matrix, uint64_t band) const {
  std::vector<float> sums(triangle_floats(bands_.width(band)));
  const Extent stored =
      entry_.sums.part(kF32.bytes_for(matrix * bands_.floats() + bands_.first_float(band)),
                       kF32.bytes_for(sums.size()));
  const StreamBuffer buffer(stored.size_bytes + kStreamAlignment);
  const MutableBytes bytes = buffer.for_transfer(stored.offset_bytes, stored.size_bytes);
  stored.input->file->stream_in(stored.offset_bytes, bytes);
  decode_f32(bytes, sums);
  return sums;
}

Compensation Covariance::factor(std::vector<float> sums, uint64_t matrix, uint64_t band) const {
  return factor_covariance(std::move(sums), bands_.width(band), entry_.tokens[matrix], ridge_);
}

void Covariance::examine() {
  Hasher hasher;
  hasher.add_field(kCompensationRevision);
  hasher.add_field(bands_.band_columns);
  survey_ = {};
  for (uint64_t matrix = 0; matrix < entry_.tokens.size(); ++matrix) {
    hasher.add_field(std::bit_cast<uint32_t>(entry_.tokens[matrix]));
    for (uint64_t band = 0; band < bands_.count(); ++band) {
      std::vector<float> sums = read(matrix, band);
      hasher.add(writable_bytes(std::span(sums)));
      const Compensation::State state = factor(std::move(sums), matrix, band).state;
      if (state == Compensation::State::kDamped) ++survey_.damped;
      if (state == Compensation::State::kDropped) ++survey_.dropped;
    }
  }
  survey_.hash = hasher.result();
}

std::shared_ptr<const Compensation> Covariance::band(uint64_t matrix, uint64_t index) const {
  if (entry_.tokens.size() == 1) matrix = 0;
  std::shared_ptr<const Compensation> found =
      cache_->get({this, matrix * bands_.count() + index}, triangle_floats(bands_.width(index)),
                  [&] { return factor(read(matrix, index), matrix, index); });
  return found->is_usable() ? found : nullptr;
}

}  // namespace kconv
