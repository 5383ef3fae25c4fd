#pragma once

#include <map>

#include "runtime/cpu/workers.h"
#include "runtime/cuda/blas.h"
#include "runtime/cuda/cuda_backend.h"
#include "runtime/cuda/cuda_weight.h"
#include "runtime/cuda/kernels/matrices.h"

namespace kconv::gpu {

// With more tokens than this, a matrix is decoded once for them all and goes to cuBLAS.
inline constexpr size_t kMostVectorTokens = 8;

// For cuBLAS, the scratch of any step, and what the pool cannot use.
inline uint64_t spare_bytes(const Device& device) {
  return std::min(512 * kMiB, device.memory_bytes() / 8);
}

// Brings matrices to the device, and multiplies by them.
class Multiplier {
 public:
  Multiplier(Device& device, const BackendOptions& options, const GpuOptions& gpu);

  void multiply(const CudaWeight& weight, View in, View out);
  // The matrices have no assignments.
  void multiply(const Matrices& matrices, View in, View out);
  void look_up(const CudaWeight& table, std::span<const Token> rows, View out);
  const float* values_of(const CudaWeight& weight);

  // Of `rows` for each head. It says nothing yet of where they are.
  Matrices describe(const CudaWeight& weight, size_t rows);
  void send_rows(const CudaWeight& weight, size_t first, size_t count, Uploader& uploader,
                 uint8_t* to);
  void send_bytes(Bytes from, Uploader& uploader, uint8_t* to);
  // A copy on the device, in time for the next kernel.
  template <class T>
  std::shared_ptr<T> upload(std::span<const T> items) {
    std::shared_ptr<T> copy = device_.allocate<T>(items.size());
    uploader_.send({reinterpret_cast<const uint8_t*>(items.data()), items.size_bytes()},
                   copy.get());
    return copy;
  }

  Device& device() const { return device_; }
  WeightCache& cache() { return cache_; }
  bool is_exact() const { return is_exact_; }
  // The most that one part of a weight takes, unless it is resident.
  uint64_t piece_bytes() const { return piece_bytes_; }
  uint64_t host_bytes() const;

 private:
  void enter_layer_of(const CudaWeight& weight);
  void place(const CudaWeight& weight, size_t heads, size_t rows);

  Device& device_;
  bool is_exact_;
  size_t resident_layers_;
  size_t layer_ = 0;
  size_t layer_count_ = 0;  // as far as seen
  Workers workers_;
  Uploader uploader_;  // on the stream that computes
  Blas blas_;
  WeightCache cache_;
  uint64_t piece_bytes_;
  std::map<const WordCodebook*, std::shared_ptr<WordCodebook>> codebooks_;
};

}  // namespace kconv::gpu
