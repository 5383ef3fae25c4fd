// An importance matrix lets an encoder clip a large weight in a column that matters little. On
// GPT-2, ggml's encoders then leave single blocks with an error of 0.8 at five bits, and 1.3 at
// two. So a block's error alone says little: what damage does, and encoders do not, is lose the
// signs.
#include "verify/tolerance.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "convert/sources/conv1d.h"
#include "convert/text.h"

namespace kconv {
namespace {

using Floats = std::span<const float>;

constexpr double kSmallestF16 = 0x1p-24;
constexpr double kFloat8Bits = 5.5;      // what three bits of fraction are worth
constexpr uint64_t kOneScaleBytes = 24;  // with a zero point and the stated shape
constexpr uint64_t kShortestBlock = 32;
constexpr uint64_t kShortestRow = 128;
constexpr double kFewestForScale = 4096;

// Only their differences choose experts, and those may be far smaller than what they have in
// common.
bool is_router_bias(const Tensor& source) {
  if (source.rows() != 1) return false;
  const std::string origin = source.origin(0);
  return contains(origin, "e_score_correction_bias") || contains(origin, "exp_probs_b");
}

Tolerance float_tolerance(std::string_view type, const Tensor& source) {
  // Rounding to BF16 and then to F16 changes no value that is BF16 already.
  const double error = source.exact_codec() == kBF16 ? 0x1p-12 : 0x1p-7;
  return {.type = type,
          .block_weights = kShortestBlock,
          .run_error = error,
          .row_error = error,
          .block_error = error,
          .negligible = kSmallestF16,
          .ignores_offset = is_router_bias(source)};
}

// The error of a good encoding is about 1.9 times 2^-bits. Zeros, whose error is 1, never pass.
Tolerance quantized_tolerance(std::string_view type, double bits, bool shares_scales) {
  const double step = std::exp2(-bits);
  return {.type = type,
          .block_weights = kShortestBlock,
          .run_error = std::clamp(5.7 * step, 0.03, 0.95),
          .row_error = 16 * step,
          .block_error = std::min(64 * step, 2.5),
          .negligible = 3e-5,
          .shared_step = shares_scales ? 2 * step : 0,
          .compensates = true};
}

struct Sums {
  double error = 0;  // of squares
  double energy = 0;
  double distance = 0;  // of magnitudes
  double size = 0;
  double weights = 0;
  double found_energy = 0;
  double found_size = 0;

  static Sums of(Floats expected, Floats found) {
    Sums sums{.weights = static_cast<double>(found.size())};
    for (size_t i = 0; i < found.size(); ++i) {
      const double value = expected[i];
      const double miss = found[i] - value;
      sums.error += miss * miss;
      sums.energy += value * value;
      sums.distance += std::abs(miss);
      sums.size += std::abs(value);
      sums.found_energy += double{found[i]} * found[i];
      sums.found_size += std::abs(found[i]);
    }
    return sums;
  }

  void add(const Sums& part) {
    error += part.error;
    energy += part.energy;
    distance += part.distance;
    size += part.size;
    weights += part.weights;
    found_energy += part.found_energy;
    found_size += part.found_size;
  }
  double relative_error() const { return std::sqrt(error / std::max(energy, 1e-60)); }
  // A clipped weight counts for less among magnitudes than among squares.
  bool exceeds(double limit) const { return relative_error() > limit && distance > limit * size; }
  // Rounding that leaves a cosine c with the source changes the length by a factor between c and
  // 1 / c. Any other factor must show among squares and among magnitudes alike.
  bool has_other_scale() const {
    const double cosine = (energy + found_energy - error) / (2 * std::sqrt(energy * found_energy));
    if (weights < kFewestForScale || !(cosine > 0)) return false;
    const double limit =
        -1.5 * std::log(cosine) + 0.25 * std::sqrt(std::max(0.0, 1 - cosine * cosine)) + 0.02;
    return std::abs(std::log(scale())) > limit && std::abs(std::log(found_size / size)) > limit;
  }
  double scale() const { return std::sqrt(found_energy / energy); }
  bool is_within(double absolute_error) const {
    return error <= absolute_error * absolute_error * weights;
  }
};

double largest_of(Floats values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// 1 if every sign is the source's, and near 0 for values that have nothing to do with it.
double sign_agreement(Floats expected, Floats found) {
  double agreeing = 0;
  double all = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    agreeing += std::signbit(expected[i]) ? -found[i] : found[i];
    all += std::abs(found[i]);
  }
  return agreeing / all;
}

std::string too_large(const Tolerance& tolerance, double error, double limit) {
  return fmt::format("has an error of {:.3g}, where {} stays below {:.2g},", error, tolerance.type,
                     limit);
}

// Empty if the block may be right. `carried` is the absolute error that it may have from others.
std::string judge_block(const Tolerance& tolerance, Floats expected, Floats found, const Sums& sums,
                        double carried) {
  const double error = sums.relative_error();
  if (error <= std::min(tolerance.block_error, Tolerance::kNearZeros)) return "";
  if (largest_of(found) < std::sqrt(sums.energy / sums.weights) / 64) {
    return "has zeros where the source has none";
  }
  if (sums.is_within(carried)) return "";
  if (error > tolerance.block_error) return too_large(tolerance, error, tolerance.block_error);
  const bool is_unrelated =
      error > tolerance.unrelated_error && sign_agreement(expected, found) < 0.5;
  return is_unrelated ? "has a block that is unlike the source's" : "";
}

std::optional<Excess> find_excess_in_spread(Tolerance tolerance, Floats expected, Floats found,
                                            uint64_t columns) {
  const auto mean = static_cast<float>(std::accumulate(expected.begin(), expected.end(), 0.0) /
                                       static_cast<double>(expected.size()));
  const auto centred = [&](Floats values) {
    std::vector<float> result(values.begin(), values.end());
    for (float& value : result) value -= mean;
    return result;
  };
  tolerance.ignores_offset = false;
  return find_excess(tolerance, centred(expected), centred(found), columns);
}

}  // namespace

Tolerance Tolerance::of(const Codec& codec, const Tensor& source) {
  if (codec.is_float()) return float_tolerance(codec.name, source);
  const double bits =
      codec.block_weights == 1 ? kFloat8Bits : 8.0 * codec.block_bytes / codec.block_weights;
  Tolerance tolerance = quantized_tolerance(codec.name, bits, codec == kNVFP4);
  tolerance.block_weights = std::max<uint64_t>(codec.block_weights, kShortestBlock);
  // The most that the smallest F16 scale can stand for.
  tolerance.negligible =
      std::clamp(codec.limit / kLargestF16 * kSmallestF16, tolerance.negligible, 2.5e-4);
  if (codec.least_range() != 0) tolerance.least_kept = 2 * codec.least_range();
  if (codec.guidance == Guidance::kNone) {
    tolerance.block_error = tolerance.run_error;
    tolerance.compensates = false;
  }
  // From a small imatrix, ggml's search for a scale and a minimum may stretch a block fourfold.
  if (codec == kQ4_1 || codec == kQ5_1) tolerance.block_error = 4;
  // These spend their few codes on the columns that matter, and leave the others' signs to chance.
  if (codec == kIQ1_S || codec == kIQ1_M) tolerance.unrelated_error = 1.15;
  return tolerance;
}

Tolerance Tolerance::of(const Weight& weight, const Tensor& source) {
  if (!weight.is_packed) return float_tolerance(weight.encoding, source);
  if (weight.encoding.ends_with("FP8")) {
    return quantized_tolerance(weight.encoding, kFloat8Bits, false);
  }
  // Floats that are rounded as they are read take more bytes than the width that ends their name.
  if (weight.stored->dtype->codec != nullptr) {
    return quantized_tolerance(weight.encoding, weight.encoding.back() - '0' - 0.5, true);
  }
  const double bits = 8.0 * static_cast<double>(weight.stored_bytes) /
                      static_cast<double>(std::max<uint64_t>(1, element_count(weight.shape())));
  Tolerance tolerance = quantized_tolerance(weight.encoding, bits - 0.5, true);
  // A scale that serves many rows comes to less than a byte for each. A Conv1D's serve columns.
  const uint64_t groups = divide_up(weight.tensor->columns(), std::max(weight.group_weights, 1U));
  tolerance.has_row_scales =
      weight.stored_bytes - weight.stored->data.size_bytes >= weight.tensor->rows() * groups &&
      !has_conv1d_name(weight.name.substr(0, weight.name.rfind('.')));
  // With one scale in all, any weight may be off by half of the step that the largest sets.
  if (weight.stored_bytes - weight.stored->data.size_bytes <= kOneScaleBytes) {
    for (const Tile& tile : cut_tile(source.whole(), 64 * kKiB)) {
      const double step =
          tolerance.shared_step * largest_of(fetch_values(source, tile)) / std::sqrt(2);
      tolerance.negligible = std::max(tolerance.negligible, 0.53 * step);
    }
  }
  return tolerance;
}

std::optional<Excess> find_excess(const Tolerance& tolerance, Floats expected, Floats found,
                                  uint64_t columns) {
  if (tolerance.ignores_offset) return find_excess_in_spread(tolerance, expected, found, columns);
  const auto negligible_among = [&](Floats values) {
    return std::max(tolerance.negligible,
                    tolerance.shared_step != 0 ? tolerance.shared_step * largest_of(values) : 0);
  };
  double negligible = negligible_among(expected);
  Sums run;
  std::vector<Sums> blocks(divide_up(columns, tolerance.block_weights));
  for (uint64_t row = 0; row < found.size() / columns; ++row) {
    const auto block_of = [&](Floats values, uint64_t block) {
      const uint64_t column = block * tolerance.block_weights;
      return values.subspan(row * columns + column,
                            std::min(tolerance.block_weights, columns - column));
    };
    if (tolerance.has_row_scales) {
      negligible = negligible_among(expected.subspan(row * columns, columns));
    }
    Sums whole;
    for (uint64_t i = 0; i < blocks.size(); ++i) {
      blocks[i] = Sums::of(block_of(expected, i), block_of(found, i));
      whole.add(blocks[i]);
    }
    if (!std::isfinite(whole.error)) return Excess{row, "holds NaN or infinity"};
    run.add(whole);

    const double carried =
        tolerance.compensates ? tolerance.run_error * std::sqrt(whole.energy / whole.weights) : 0;
    for (uint64_t i = 0; i < blocks.size(); ++i) {
      const bool is_erased =
          blocks[i].found_energy == 0 && largest_of(block_of(expected, i)) > tolerance.least_kept;
      if (blocks[i].is_within(negligible) && !is_erased) continue;
      std::string description =
          judge_block(tolerance, block_of(expected, i), block_of(found, i), blocks[i], carried);
      if (!description.empty()) return Excess{row, std::move(description)};
    }
    if (columns >= kShortestRow && !whole.is_within(negligible) &&
        whole.exceeds(tolerance.row_error)) {
      return Excess{row, too_large(tolerance, whole.relative_error(), tolerance.row_error)};
    }
  }
  if (run.is_within(tolerance.negligible)) return std::nullopt;
  if (run.exceeds(tolerance.run_error)) {
    return Excess{0, too_large(tolerance, run.relative_error(), tolerance.run_error)};
  }
  if (!run.has_other_scale()) return std::nullopt;
  return Excess{0, fmt::format("is {:.2g} times the source's", run.scale())};
}

}  // namespace kconv
