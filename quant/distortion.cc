#include "quant/distortion.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/distortion.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// Weight i goes to sum i % kMaxLanes at any vector width.
template <bool kIsWeighted>
HWY_INLINE Distortion sum_lanes(const Rows& rows, size_t first_column, const float* decoded) {
  std::array<std::array<float, kMaxLanes>, 4> sums{};
  for (size_t lane = 0; lane < kMaxLanes; lane += hn::Lanes(kFloats)) {
    Floats error = splat(0);
    Floats energy = error;
    Floats weighted_error = error;
    Floats weighted_energy = error;
    size_t column = first_column;
    for (size_t i = lane; i < rows.weights.size(); i += kMaxLanes) {
      const Floats weight = hn::LoadU(kFloats, &rows.weights[i]);
      const Floats miss = hn::Sub(weight, hn::LoadU(kFloats, decoded + i));
      error = fused(miss, miss, error);
      energy = fused(weight, weight, energy);
      if constexpr (kIsWeighted) {
        const Floats importance = hn::LoadU(kFloats, &rows.importance[column + lane]);
        weighted_error = fused(hn::Mul(importance, miss), miss, weighted_error);
        weighted_energy = fused(hn::Mul(importance, weight), weight, weighted_energy);
        column = column + kMaxLanes == rows.importance.size() ? 0 : column + kMaxLanes;
      }
    }
    hn::StoreU(error, kFloats, &sums[0][lane]);
    hn::StoreU(energy, kFloats, &sums[1][lane]);
    hn::StoreU(weighted_error, kFloats, &sums[2][lane]);
    hn::StoreU(weighted_energy, kFloats, &sums[3][lane]);
  }
  Distortion total;
  for (size_t lane = 0; lane < kMaxLanes; ++lane) {
    total.error += sums[0][lane];
    total.energy += sums[1][lane];
    total.weighted_error += sums[2][lane];
    total.weighted_energy += sums[3][lane];
  }
  return total;
}

Distortion sum_in_floats(const Rows& rows, size_t first_column, const float* decoded) {
  return rows.importance.empty() ? sum_lanes<false>(rows, 0, decoded)
                                 : sum_lanes<true>(rows, first_column, decoded);
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(sum_in_floats);

namespace {

// A multiple of every block, and small enough for the first cache.
constexpr size_t kStripWeights = 4096;

Distortion sum_in_doubles(const Rows& rows, size_t column, const float* decoded) {
  Distortion total;
  for (size_t i = 0; i < rows.weights.size(); ++i) {
    const double weight = rows.weights[i];
    const double miss = weight - decoded[i];
    total.error += miss * miss;
    total.energy += weight * weight;
    if (rows.importance.empty()) continue;
    total.weighted_error += rows.importance[column] * miss * miss;
    total.weighted_energy += rows.importance[column] * weight * weight;
    if (++column == rows.importance.size()) column = 0;
  }
  return total;
}

// Whether floats had the range for these sums.
bool is_in_range(double error, double energy) {
  return std::isfinite(error + energy) && energy > 0x1p-70;
}

Distortion sum_strip(const Rows& rows, size_t column, const float* decoded) {
  if (rows.weights.size() % 32 == 0) {
    const Distortion sums = HWY_DYNAMIC_DISPATCH(sum_in_floats)(rows, column, decoded);
    if (is_in_range(sums.error, sums.energy) &&
        (rows.importance.empty() || is_in_range(sums.weighted_error, sums.weighted_energy))) {
      return sums;
    }
  }
  return sum_in_doubles(rows, column, decoded);
}

double root_of_ratio(double error, double energy) {
  return energy == 0 ? 0 : std::sqrt(error / energy);
}

}  // namespace

Distortion& Distortion::operator+=(const Distortion& other) {
  error += other.error;
  energy += other.energy;
  weighted_error += other.weighted_error;
  weighted_energy += other.weighted_energy;
  return *this;
}

double Distortion::relative_rms() const { return root_of_ratio(error, energy); }

double Distortion::weighted_relative_rms() const {
  return root_of_ratio(weighted_error, weighted_energy);
}

Distortion measure_distortion(const Rows& rows, const Codec& codec, Bytes blocks) {
  alignas(64) std::array<float, kStripWeights> decoded;
  Distortion total;
  for (size_t first = 0; first < rows.weights.size(); first += kStripWeights) {
    const size_t count = std::min(kStripWeights, rows.weights.size() - first);
    codec.decode(blocks.subspan(codec.bytes_for(first), codec.bytes_for(count)),
                 std::span(decoded).first(count));
    const size_t column = rows.importance.empty() ? 0 : first % rows.importance.size();
    total +=
        sum_strip({rows.weights.subspan(first, count), rows.importance}, column, decoded.data());
  }
  return total;
}

Distortion encode_and_measure(Rows rows, const Codec& codec, MutableBytes blocks) {
  std::vector<double> losses(
      rows.compensation != nullptr ? rows.weights.size() / rows.importance.size() : 0);
  rows.losses = losses;
  codec.encoder(rows, blocks);
  Distortion total = measure_distortion(rows, codec, blocks);
  if (rows.compensation != nullptr) {
    total.weighted_error = std::accumulate(losses.begin(), losses.end(), 0.0);
  }
  return total;
}

}  // namespace kconv
#endif
