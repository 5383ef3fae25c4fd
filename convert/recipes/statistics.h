#pragma once

#include "convert/plan.h"
#include "convert/planning.h"

namespace kconv {

// An imatrix as one model's sections use it. Each part is read through once, however often it is
// asked for.
class Statistics {
 public:
  // The imatrix must outlive the sections. `is_tied` if the embedding is also the head.
  Statistics(const Imatrix& imatrix, bool compensates, bool is_tied, const Planning& planning);

  const Imatrix& imatrix() const { return imatrix_; }
  const std::shared_ptr<CompensationCache>& cache() const { return cache_; }
  // 0 if it was not measured.
  float sensitivity(std::string_view name) const;

  // Gives a section that is encoded as blocks what the entry has for it, if there is one.
  void attach(Section& section, std::string_view entry_name);
  // Factors the covariances that the sections have, and notes those that gave trouble.
  void examine(std::span<const Section> sections, std::vector<std::string>& notes);

 private:
  float ridge_for(std::string_view name, const Tensor& tensor) const;

  const Imatrix& imatrix_;
  bool compensates_;
  bool is_tied_;
  Planning planning_;
  std::shared_ptr<CompensationCache> cache_ = std::make_shared<CompensationCache>();
  std::map<const ImatrixEntry*, std::shared_ptr<const Importance>> importances_;
  std::map<std::pair<std::string_view, float>, std::shared_ptr<Covariance>> covariances_;
};

}  // namespace kconv
