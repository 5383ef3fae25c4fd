#include <cublas_v2.h>

#include <bit>

#include "tests/stand_in/controls.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's
struct cublasContext {
  cudaStream_t stream = nullptr;
};

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (stand_in::next_call_fails()) return CUBLAS_STATUS_ALLOC_FAILED;
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return stand_in::next_call_fails() ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS;
}

// Matrices are stored by columns. C is m by n, and the factors are m by k and k by n once formed.
cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType /*a_type*/, int lda, long long a_stride,
    const void* b, cudaDataType /*b_type*/, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType /*c_type*/, int ldc, long long c_stride, int batches,
    cublasComputeType_t arithmetic, cublasGemmAlgo_t /*algorithm*/) {
  stand_in::insist(a_form == CUBLAS_OP_T && b_form == CUBLAS_OP_N &&
                       *static_cast<const float*>(alpha) == 1 &&
                       *static_cast<const float*>(beta) == 0,
                   "only C = A'B is written here");
  if (lda < k || ldb < k || ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
  // TF32 has ten bits after the point.
  const uint32_t kept_bits = arithmetic == CUBLAS_COMPUTE_32F ? ~0U : ~0U << 13;
  const auto factor = [=](float value) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & kept_bits);
  };
  const cudaError_t status = stand_in::enqueue(handle->stream, [=] {
    for (long long batch = 0; batch < batches; ++batch) {
      for (long long j = 0; j < n; ++j) {
        for (long long i = 0; i < m; ++i) {
          const float* left = static_cast<const float*>(a) + batch * a_stride + i * lda;
          const float* right = static_cast<const float*>(b) + batch * b_stride + j * ldb;
          float sum = 0;
          for (int at = 0; at < k; ++at) sum += factor(left[at]) * factor(right[at]);
          static_cast<float*>(c)[batch * c_stride + j * ldc + i] = sum;
        }
      }
    }
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
// NOLINTEND(readability-identifier-naming)
