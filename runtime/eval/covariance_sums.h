#pragma once

#include "formats/imatrix.h"
#include "quant/compensation.h"
#include "runtime/cpu/workers.h"
#include "runtime/eval/draft_sums.h"

namespace kconv {

// Gathers the covariance of each input once, however many weights share it. The experts of a layer
// share theirs with the router, and so it is pooled over all tokens.
class CovarianceSums {
 public:
  // The backend and the draft must outlive it.
  CovarianceSums(Backend& backend, DraftSums& draft, size_t threads)
      : backend_(backend), draft_(draft), workers_(threads) {}

  // Show it one token's way through the model. Inputs of a layer that are equal are taken for one.
  void list(const WeightInputs& in, bool is_wanted);
  // Then this declares the tensors and the keys. Gives the number of covariances.
  size_t declare(GgufMetadata& metadata);
  static uint64_t working_bytes() { return 2 * kF32.bytes_for(kSliceTokens * kMostBandColumns); }

  void add(const WeightInputs& in);
  void write_counts();

 private:
  struct Input {
    Bands bands;
    std::vector<uint64_t> tokens;  // for each matrix
    std::vector<std::string> weights;
    size_t sums_place = 0;
    size_t tokens_place = 0;
  };

  void add_band(View values, std::span<float> triangle);

  Backend& backend_;
  DraftSums& draft_;
  Workers workers_;
  std::map<std::string, Input, std::less<>> inputs_;  // by the name that it is first shown under
  std::map<std::string, std::string> by_contents_;
  std::string experts_input_;  // in case the first token is all zeros, and matches nothing
  std::vector<float> dense_;
  std::vector<float> padded_;
};

}  // namespace kconv
