#include "runtime/cuda/blas.h"

#include <dlfcn.h>

#include "quant/error.h"

namespace kconv::gpu {
namespace {

// Where the loader looks, and then where the toolkit was at build time and usually is.
void* open_library() {
  const std::string name = fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR);
  for (const char* folder : {"", KCONV_CUDA_LIBRARIES "/", "/usr/local/cuda/lib64/"}) {
    if (void* library = dlopen((folder + name).c_str(), RTLD_NOW)) return library;
  }
  fail_resource("cuda: {} cannot be loaded; put it on LD_LIBRARY_PATH, or use --device cpu", name);
}

// The program's own symbols come first, as they would if it were linked.
template <class Function>
Function find(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (address == nullptr) {
    static void* const library = open_library();
    address = dlsym(library, name);
  }
  if (address == nullptr) {
    fail_resource("cuda: cuBLAS lacks {}; install it again, or use --device cpu", name);
  }
  return reinterpret_cast<Function>(address);
}

void check_blas(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) check(cudaErrorMemoryAllocation, action);
  fail_resource("cuda: failed to {}: cuBLAS status {}; use --device cpu", action,
                static_cast<int>(status));
}

}  // namespace

Blas::Blas(cudaStream_t stream, bool is_exact)
    : gemm_(find<Gemm>("cublasGemmStridedBatchedEx")),
      arithmetic_(is_exact ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_FAST_TF32) {
  // Compiles only if one of the overloads has this type.
  static_assert(sizeof(static_cast<Gemm>(cublasGemmStridedBatchedEx)) != 0);
  const auto destroy = find<decltype(&cublasDestroy_v2)>("cublasDestroy_v2");
  cublasHandle_t handle = nullptr;
  check_blas(find<decltype(&cublasCreate_v2)>("cublasCreate_v2")(&handle), "start cuBLAS");
  handle_.reset(handle, [destroy](cublasHandle_t unused) {
    check_later(destroy(unused) == CUBLAS_STATUS_SUCCESS ? cudaSuccess : cudaErrorUnknown);
  });
  check_blas(find<decltype(&cublasSetStream_v2)>("cublasSetStream_v2")(handle, stream),
             "start cuBLAS");
}

// cuBLAS stores by columns, so it sees each matrix transposed and each token as a column.
void Blas::multiply(const float* matrices, View in, View out) const {
  constexpr float kOne = 1;
  constexpr float kZero = 0;
  const auto narrow = [](size_t size) { return static_cast<int>(size); };
  const auto wide = [](size_t size) { return static_cast<long long>(size); };
  check_blas(gemm_(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, narrow(out.width), narrow(in.tokens),
                   narrow(in.width), &kOne, matrices, CUDA_R_32F, narrow(in.width),
                   wide(out.width * in.width), in.data, CUDA_R_32F, narrow(in.token_stride),
                   wide(in.head_stride), &kZero, out.data, CUDA_R_32F, narrow(out.token_stride),
                   wide(out.head_stride), narrow(in.heads), arithmetic_, CUBLAS_GEMM_DEFAULT),
             "multiply matrices");
}

}  // namespace kconv::gpu
