#pragma once

#include "convert/graph/compensation_cache.h"
#include "convert/graph/tensor.h"
#include "formats/hash.h"
#include "formats/imatrix.h"

namespace kconv {

// How the columns of one input vary together, for all the tensors that share it. It reads and
// factors on demand, is safe to share between threads, and must not outlive its entry.
class Covariance {
 public:
  struct Survey {
    Hash hash;            // of everything that band() depends on
    uint64_t damped = 0;  // these two count bands
    uint64_t dropped = 0;
  };

  // `ridge` is as for Importance.
  Covariance(const CovarianceEntry& entry, uint64_t columns, float ridge,
             std::shared_ptr<CompensationCache> cache);

  // Refuses a tensor that the entry does not fit. Call it before anything is read.
  void check_fit(std::string_view name, const Tensor& tensor) const;
  // Reads and factors all of it. Not thread-safe.
  void examine();

  const std::string& name() const { return entry_.name; }
  const Bands& bands() const { return bands_; }
  const Survey& survey() const { return survey_; }
  // For one of a tensor's matrices. Null if its rows can only be rounded plainly there.
  std::shared_ptr<const Compensation> band(uint64_t matrix, uint64_t index) const;

 private:
  std::vector<float> read(uint64_t matrix, uint64_t band) const;
  Compensation factor(std::vector<float> sums, uint64_t matrix, uint64_t band) const;

  const CovarianceEntry& entry_;
  Bands bands_;
  float ridge_;
  std::shared_ptr<CompensationCache> cache_;
  Survey survey_;
};

}  // namespace kconv
