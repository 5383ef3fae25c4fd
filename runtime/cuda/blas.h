#pragma once

#include <cublas_v2.h>

#include "runtime/cuda/device.h"
#include "runtime/view.h"

namespace kconv::gpu {

// cuBLAS, opened at run time so that krun starts on a machine without it.
class Blas {
 public:
  // Unless `is_exact`, factors are rounded to TF32 for the tensor cores.
  Blas(cudaStream_t stream, bool is_exact);

  // `matrices` has out.width rows of in.width for each head, one after another.
  void multiply(const float* matrices, View in, View out) const;

 private:
  // The header overloads the name, for an older type of the last but one argument.
  using Gemm = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                  int, const void*, const void*, cudaDataType, int, long long,
                                  const void*, cudaDataType, int, long long, const void*, void*,
                                  cudaDataType, int, long long, int, cublasComputeType_t,
                                  cublasGemmAlgo_t);

  std::shared_ptr<cublasContext> handle_;
  Gemm gemm_;
  cublasComputeType_t arithmetic_;
};

}  // namespace kconv::gpu
