#include "convert/recipes/trials.h"

#include <algorithm>
#include <cmath>

namespace kconv {
namespace {

// A patch is kRowsAtOnce rows of one band of one matrix, read in runs.
constexpr uint64_t kRunRows = 4;
constexpr uint64_t kLeastPatches = 8;
constexpr uint64_t kLeastPatchesOfStack = 16;

// The golden ratio's multiples, which fall evenly whatever period the rows have.
uint64_t scatter(uint64_t draw, uint64_t count) {
  const auto fraction = static_cast<uint32_t>((draw + 1) * 0x9E3779B9U);
  return std::min(static_cast<uint64_t>(fraction * 0x1p-32 * static_cast<double>(count)),
                  count - 1);
}

class Sampler {
 public:
  explicit Sampler(const Section& section)
      : section_(section),
        tensor_(*section.tensor),
        matrix_rows_(tensor_.shape()[tensor_.shape().size() - 2]),
        matrices_(tensor_.rows() / matrix_rows_),
        bands_(section.covariance ? section.covariance->bands() : Bands::even(tensor_.columns())),
        passes_(divide_up(matrices_ > 1 ? kLeastPatchesOfStack : kLeastPatches, bands_.count())) {
    bands_.band_columns = round_up(bands_.band_columns, kColumnStep);
    if (!section.importance || section.importance->tokens().size() != matrices_) return;
    double sum = 0;
    for (const float tokens : section.importance->tokens()) tokens_so_far_.push_back(sum += tokens);
  }

  void run(std::vector<Trial>& trials) const {
    for (uint64_t band = 0; band < bands_.count(); ++band) {
      for (uint64_t pass = 0; pass < passes_; ++pass) {
        try_patch(band, pass * bands_.count() + band, trials);
      }
    }
    const uint64_t runs = passes_ * kRowsAtOnce / kRunRows;
    const auto rows = static_cast<double>(runs * run_rows());
    for (Trial& trial : trials) {
      Distortion& sums = trial.distortion;
      sums = {sums.error / rows, sums.energy / rows, sums.weighted_error / rows,
              sums.weighted_energy / rows};
    }
  }

 private:
  uint64_t run_rows() const { return std::min(kRunRows, matrix_rows_); }

  // An expert is drawn as often as tokens reached it.
  uint64_t matrix_for(uint64_t patch) const {
    const double place =
        (static_cast<double>(patch) + 0.5) / static_cast<double>(passes_ * bands_.count());
    if (tokens_so_far_.empty() || tokens_so_far_.back() == 0) {
      return static_cast<uint64_t>(place * static_cast<double>(matrices_));
    }
    return std::ranges::lower_bound(tokens_so_far_, place * tokens_so_far_.back()) -
           tokens_so_far_.begin();
  }

  void try_patch(uint64_t band, uint64_t patch, std::vector<Trial>& trials) const {
    const uint64_t matrix = matrix_for(patch);
    Tile tile{0, run_rows(), bands_.first_column(band), bands_.width(band)};
    std::vector<float> weights;
    constexpr uint64_t kRuns = kRowsAtOnce / kRunRows;
    for (uint64_t draw = patch * kRuns; draw < (patch + 1) * kRuns; ++draw) {
      tile.first_row = matrix * matrix_rows_ + scatter(draw, matrix_rows_ - tile.row_count + 1);
      std::ranges::copy(fetch_values(tensor_, tile), std::back_inserter(weights));
    }
    std::vector<float> importance(section_.importance ? tile.column_count : 0);
    if (section_.importance) section_.importance->read(tile, FetchingSource(), importance);
    const std::shared_ptr<const Compensation> compensation =
        section_.covariance ? section_.covariance->band(matrix, band) : nullptr;

    std::erase_if(trials, [&](const Trial& trial) {
      return !tensor_.yields(*trial.type) && find_beyond(weights, trial.type->limit);
    });
    std::vector<uint8_t> blocks(kF32.bytes_for(weights.size()));
    for (Trial& trial : trials) {
      const Codec& type = trial.is_native && tensor_.yields(*trial.type) ? kF32 : *trial.type;
      trial.distortion += encode_and_measure(
          {weights, importance, type.compensates() ? compensation.get() : nullptr}, type,
          std::span(blocks).first(type.bytes_for(weights.size())));
    }
  }

  const Section& section_;
  const Tensor& tensor_;
  uint64_t matrix_rows_;
  uint64_t matrices_;
  Bands bands_;
  uint64_t passes_;  // over the bands
  std::vector<double> tokens_so_far_;
};

}  // namespace

double Trial::relative_error() const {
  if (distortion.weighted_energy != 0) {
    return distortion.weighted_error / distortion.weighted_energy;
  }
  if (distortion.energy != 0) return distortion.error / distortion.energy;
  if (is_native) return 0;
  // A sample of zeros says nothing of the other rows, where each half bit should halve the error.
  const double half_bits = 16.0 * type->block_bytes / type->block_weights;
  const int whole = static_cast<int>(half_bits);
  return std::ldexp(1 - (half_bits - whole) / 2, -whole);
}

std::vector<Trial> try_types(const Section& section, std::span<const Codec* const> types) {
  std::vector<Trial> trials;
  for (const Codec* type : types) {
    const bool is_repack = !type->is_float() && section.tensor->yields(*type);
    trials.push_back({type, is_repack || *type == section.tensor->native_codec()});
  }
  Sampler(section).run(trials);
  return trials;
}

}  // namespace kconv
