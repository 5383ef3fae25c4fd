#include "runtime/cuda/device.h"

#include <algorithm>
#include <utility>

#include "quant/bytes.h"
#include "quant/error.h"
#include "runtime/cuda/cuda_backend.h"

namespace kconv::gpu {
namespace {

thread_local cudaError_t unreported_status = cudaSuccess;

bool has_driver() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess && version != 0;
}

// By default a pool gives its memory back whenever the host waits, which is once for each token.
void set_pool_to_keep_memory() {
  cudaMemPool_t pool = nullptr;
  uint64_t kept_bytes = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, 0), "open a memory pool");
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "open a memory pool");
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorMemoryAllocation) {
    fail_resource(
        "cuda: too little memory to {}; lower --gpu-memory or --ctx-size, or use --device cpu",
        action);
  }
  fail_resource("cuda: failed to {}: {}; use --device cpu", action, cudaGetErrorString(status));
}

void check_later(cudaError_t status) noexcept {
  if (status != cudaSuccess) unreported_status = status;
}

Stream::Stream() {
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
}

Stream::~Stream() { check_later(cudaStreamDestroy(stream_)); }

Event::Event() {
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "make an event");
}

Event::~Event() { check_later(cudaEventDestroy(event_)); }

Buffer::Buffer(uint64_t size_bytes, cudaStream_t stream) : stream_(stream) {
  check(cudaMallocAsync(&data_, round_up(size_bytes, 16) + 16, stream), "hold values on the GPU");
}

Buffer::~Buffer() { check_later(cudaFreeAsync(data_, stream_)); }

Device::Identity::Identity() {
  unreported_status = cudaSuccess;
  if (!has_driver()) {
    fail_resource("cuda: there is no NVIDIA driver; install one, or use --device cpu");
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail_resource("cuda: the NVIDIA driver is too old for CUDA {}; update it, or use --device cpu",
                  CUDART_VERSION / 1000);
  }
  check(status, "find a GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "find a GPU");
  name = properties.name;
  processor_count = static_cast<unsigned>(properties.multiProcessorCount);
  if (properties.major < 8) {
    fail_resource("cuda: {} has compute capability {}.{}, and krun needs 8.0; use --device cpu",
                  name, properties.major, properties.minor);
  }
}

Device::Device() {
  set_pool_to_keep_memory();
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
  memory_bytes_ = free;
}

Device::~Device() {
  cudaMemPool_t pool = nullptr;
  check_later(cudaDeviceSynchronize());
  check_later(cudaDeviceGetDefaultMemPool(&pool, 0));
  if (pool != nullptr) check_later(cudaMemPoolTrimTo(pool, 0));
}

uint64_t Device::take_peak_bytes() { return std::exchange(peak_bytes_, held_bytes_); }

std::shared_ptr<void> Device::allocate_bytes(uint64_t size_bytes) {
  const auto buffer = std::make_shared<Buffer>(size_bytes, stream_);
  held_bytes_ += size_bytes;
  peak_bytes_ = std::max(peak_bytes_, held_bytes_);
  return {buffer->data(), [this, buffer, size_bytes](void*) { held_bytes_ -= size_bytes; }};
}

void Device::download(const void* from, size_t size_bytes, void* to) const {
  check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDeviceToHost, stream_), "compute");
  check(cudaStreamSynchronize(stream_), "compute");
  check(std::exchange(unreported_status, cudaSuccess), "release what it held");
}

}  // namespace kconv::gpu

bool kconv::has_gpu() {
  int count = 0;
  return gpu::has_driver() && cudaGetDeviceCount(&count) != cudaErrorNoDevice;
}

std::string kconv::describe_cuda() {
  return fmt::format("{}.{}, {} a driver", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10,
                     gpu::has_driver() ? "with" : "without");
}
