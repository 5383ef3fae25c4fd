// Small problems for a backend, with ragged shapes. Each returns all that it computed.
#pragma once

#include <map>

#include "runtime/backend.h"
#include "runtime/cuda/cuda_backend.h"
#include "tests/support/stores.h"

namespace kconv {

using Problem = std::vector<float> (*)(Backend& backend);
// By name. Between them they use every operation.
const std::map<std::string, Problem>& backend_problems();

// Amid other values, and at an address that is not aligned.
Activations placed(Backend& backend, size_t width, std::span<const float> values);
Activations random_values(Backend& backend, size_t tokens, size_t width, uint32_t seed,
                          float deviation = 1);
std::vector<float> downloaded(Backend& backend, View values);

// So small that even these problems' weights come in several transfers, and replace each other.
inline const GpuOptions kCrampedGpu{.weight_bytes = 6 * kKiB, .transfer_bytes = kKiB};

// Skips if there is no GPU, which the stand-in always is. One that does not start is a failure.
class GpuTest : public StoreTest {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "this machine has no GPU";
    make_cuda_backend({});
  }
};

}  // namespace kconv
