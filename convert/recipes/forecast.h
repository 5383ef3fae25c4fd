#pragma once

#include <map>
#include <string>

#include "convert/recipes/allocation.h"
#include "quant/distortion.h"

namespace kconv {

// What sampled rows say that quantizing will cost.
struct Forecast {
  enum class Basis : uint8_t {
    kWeights,     // alone
    kImportance,  // and an imatrix
    kProbes,      // and measured sensitivities, without which a loss has no unit
  };
  struct TensorForecast {
    double loss;
    double stake;
    Distortion distortion;
  };

  Basis basis = Basis::kWeights;
  uint64_t target_bytes = 0;  // 0 if the types were not chosen for one
  double loss = 0;            // an estimate of the KL divergence
  std::map<std::string, TensorForecast, std::less<>> tensors;
  std::vector<Cost> frontier;  // in sizes of the whole output
};

}  // namespace kconv
