#include "tools/kconv/tensor_quality.h"

namespace kconv {

double TensorQuality::bits_per_weight() const {
  return TypeTotal{.weights = element_count(section->shape()), .size_bytes = section->size_bytes()}
      .bits_per_weight();
}

bool is_calibrated(const Section& section) {
  return section.importance && !section.importance->is_estimate();
}

std::vector<TensorQuality> quality_of(const Plan& plan, const JobReport& report) {
  std::vector<TensorQuality> tensors;
  for (size_t i = 0; i < plan.sections.size(); ++i) {
    const Section& section = plan.sections[i];
    const auto& [is_written, inexact_scales, distortion] = report.sections[i];
    if (!section.is_tensor) continue;
    Errors errors;
    // A repack is not decoded again, so what rounding a scale cost is not known.
    if (is_written && inexact_scales == 0) errors.plain = distortion.relative_rms();
    if (is_written && is_calibrated(section)) errors.weighted = distortion.weighted_relative_rms();
    tensors.push_back({&section, inexact_scales, errors});
  }
  return tensors;
}

double file_bits_per_weight(const Plan& plan, const JobReport& report) {
  return TypeTotal{.weights = plan.totals.all().weights, .size_bytes = report.total_bytes}
      .bits_per_weight();
}

}  // namespace kconv
