// Takes the backend's place in a build without CUDA.
#include "quant/error.h"
#include "runtime/cuda/cuda_backend.h"

namespace kconv {

bool has_gpu() { return false; }

std::string describe_cuda() { return "not in this build"; }

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& /*options*/,
                                           const GpuOptions& /*gpu*/) {
  fail_resource(
      "cuda: this krun was built without it; build again with nvcc on the PATH, or use --device "
      "cpu");
}

}  // namespace kconv
