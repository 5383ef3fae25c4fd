// Carries rounding error along a row in each lane. Included once per target.
#if defined(KCONV_CARRY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KCONV_CARRY_INL_H
#undef KCONV_CARRY_INL_H
#else
#define KCONV_CARRY_INL_H
#endif

#include <algorithm>

#include "quant/compensation.h"
#include "quant/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

// A column's target is its weight plus its shares of the earlier columns' errors, and its error is
// its target less what it was rounded to.
class Carry {
 public:
  // `importance` has a value for each column of the band.
  Carry(const Compensation& compensation, std::span<const float> importance)
      : shares_(compensation.shares.data()), columns_(importance.size()) {
    for (size_t i = 0; i < columns_; ++i) {
      costs_[i] = (importance[i] + compensation.floor) * compensation.remaining[i];
      costs_in_eights_[i] =
          (importance[i] + compensation.floor) * compensation.remaining_in_eights[i];
      cost_unit_ = std::max(cost_unit_, costs_in_eights_[i]);
    }
    for (size_t i = 0; i < columns_; ++i) {
      costs_[i] = costs_[i] / cost_unit_ + 0x1p-22F;
      costs_in_eights_[i] = costs_in_eights_[i] / cost_unit_ + 0x1p-22F;
    }
  }

  // Above 0, and at most about 1.
  const float* costs(size_t column) const { return &costs_[column]; }
  const float* costs_in_eights(size_t column) const { return &costs_in_eights_[column]; }
  Floats* errors(size_t column) { return &errors_[column]; }
  // Within a panel: what column + j takes of the error of column + i is at i * kPanelColumns + j.
  const float* shares(size_t column) const { return shares_ + triangle_place(column, column); }

  // Adds to the targets of the columns from `column` on their shares of the errors from `since` up
  // to there.
  HWY_NOINLINE void catch_up(size_t since, size_t column, std::span<Floats> targets) const {
    constexpr size_t kErrorsInCache = 64;  // with their shares, for all of a panel's passes
    for (size_t panel = 0; panel < targets.size(); panel += kPanelColumns) {
      const size_t end = std::min(panel + kPanelColumns, targets.size());
      for (size_t first = since; first < column; first += kErrorsInCache) {
        for (size_t i = panel; i < end; i += kProductSums) {
          add_products({reinterpret_cast<const float*>(&errors_[first]), kLanes},
                       {shares_ + triangle_place(first, column + i), kPanelColumns},
                       std::min(kErrorsInCache, column - first), &targets[i]);
        }
      }
    }
  }

  // Once the whole band is rounded, for as many lanes as there are places.
  void write_losses(std::span<double> losses) const {
    Floats sum = splat(0);
    for (size_t i = 0; i < columns_; ++i) {
      sum = fused(errors_[i] * splat(costs_[i]), errors_[i], sum);
    }
    std::array<float, kLanes> lanes;
    hn::StoreU(sum, kFloats, lanes.data());
    for (size_t lane = 0; lane < losses.size(); ++lane) {
      losses[lane] = double{lanes[lane]} * cost_unit_;
    }
  }

 private:
  const float* shares_;
  size_t columns_;
  float cost_unit_ = 0x1p-120F;
  std::array<float, kMostBandColumns> costs_;
  std::array<float, kMostBandColumns> costs_in_eights_;
  std::array<Floats, kMostBandColumns> errors_;
};

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
