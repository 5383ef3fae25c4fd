#pragma once

#include "convert/executor/job.h"

namespace kconv {

// Relative RMS. Both are empty where nothing was measured.
struct Errors {
  std::optional<double> plain;
  std::optional<double> weighted;
};

struct TensorQuality {
  const Section* section;
  uint64_t inexact_scales;
  Errors errors;

  double bits_per_weight() const;
  // The error that the encoder aimed to keep small.
  double rank() const { return errors.weighted.value_or(errors.plain.value_or(0)); }
};

bool is_calibrated(const Section& section);

// These take a plan that measures error, and its report.
std::vector<TensorQuality> quality_of(const Plan& plan, const JobReport& report);
double file_bits_per_weight(const Plan& plan, const JobReport& report);

}  // namespace kconv
