#pragma once

#include <optional>

#include "runtime/backend.h"

namespace kconv {

struct GpuOptions {
  // The most device memory for weights. By default, what is free less room for tokens.
  std::optional<uint64_t> weight_bytes;
  // Layers from this one on are not resident, even if there is room.
  size_t resident_layers = SIZE_MAX;
  // Weights are read and copied this much at a time, or a row if that is more.
  uint64_t transfer_bytes = 8 * kMiB;
};

// Whether there may be one. It is false without a driver, and in a build without CUDA.
bool has_gpu();

// The toolkit's version and whether there is a driver, in words. It starts no GPU.
std::string describe_cuda();

// A resource error, with the reason, if there is no usable GPU, and a usage error if the options
// ask for what only the CPU has. In exact mode it computes in F32, but the order of a sum depends
// on the size of the batch.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options,
                                           const GpuOptions& gpu = {});

}  // namespace kconv
