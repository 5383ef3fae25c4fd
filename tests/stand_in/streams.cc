// The device, its memory, and streams whose work waits until the host does.
#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <cstring>
#include <deque>
#include <map>
#include <memory>

#include "tests/stand_in/controls.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's
struct CUstream_st {
  // Runs the first `count` of all that was ever put on it.
  void run_to(uint64_t count) {
    while (started < count) {
      const std::function<void()> work = std::move(queue.front());
      queue.pop_front();
      ++started;
      work();
    }
  }
  uint64_t end() const { return started + queue.size(); }

  std::deque<std::function<void()>> queue;
  uint64_t started = 0;
};

// A place in a stream, which it keeps alive.
struct CUevent_st {
  void reach() const {
    if (stream) stream->run_to(place);
  }

  std::shared_ptr<CUstream_st> stream;
  uint64_t place = 0;
};

namespace stand_in {
namespace {

constexpr std::align_val_t kAlignment{256};

std::map<cudaStream_t, std::shared_ptr<CUstream_st>> streams;
// By address, the sizes of what the device and the host's pinned memory have.
using Allocations = std::map<const void*, size_t>;
Allocations on_device, pinned;

bool lies_in(const Allocations& allocations, const void* start, size_t size_bytes) {
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return false;
  --found;
  return reinterpret_cast<uintptr_t>(start) + size_bytes <=
         reinterpret_cast<uintptr_t>(found->first) + found->second;
}

void* allocate(Allocations& allocations, size_t size_bytes) {
  void* memory = ::operator new(size_bytes, kAlignment);
  std::memset(memory, 0xFF, size_bytes);
  allocations[memory] = size_bytes;
  return memory;
}

// Wiped, so that a later read goes wrong without a sanitizer too.
void release(Allocations& allocations, void* memory) {
  explicit_bzero(memory, allocations.at(memory));
  allocations.erase(memory);
  ::operator delete(memory, kAlignment);
}

void wait_on_host(const CUevent_st& event) {
  for (const auto& [handle, stream] : streams) {
    if (controls().hurries_other_streams && stream != event.stream) stream->run_to(stream->end());
  }
  event.reach();
}

CUevent_st end_of(cudaStream_t stream) { return {streams.at(stream), stream->end()}; }

template <class Effect>
cudaError_t call(const Effect& effect) {
  if (next_call_fails()) return cudaErrorUnknown;
  effect();
  return cudaSuccess;
}

// One that gives something back does so even if it reports a failure.
cudaError_t after_release() { return next_call_fails() ? cudaErrorUnknown : cudaSuccess; }

}  // namespace

Controls& controls() {
  static Controls the_controls;
  return the_controls;
}

bool is_omitted(std::source_location wait) {
  if (!controls().lists_waits && controls().omitted_wait.empty()) return false;
  static std::map<std::pair<const char*, uint32_t>, std::string> names;
  std::string& name = names[{wait.file_name(), wait.line()}];
  if (name.empty()) {
    name = fmt::format("{}:{}", std::strrchr(wait.file_name(), '/') + 1, wait.line());
  }
  if (controls().lists_waits) controls().waits.insert(name);
  return name == controls().omitted_wait;
}

bool next_call_fails() { return controls().calls++ == controls().failing_call; }

void insist(bool holds, const char* rule) {
  if (holds) return;
  fmt::print(stderr, "CUDA stand-in: {}\n", rule);
  std::abort();
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  return call([&] { streams.at(stream)->queue.push_back(std::move(work)); });
}

}  // namespace stand_in

using namespace stand_in;

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidValue ? "invalid argument" : "unknown error";
}

cudaError_t cudaDriverGetVersion(int* version) {
  return call([&] { *version = controls().has_driver ? CUDART_VERSION : 0; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = 1; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return call([&] { *properties = {"a stand-in", controls().compute_capability, 0, 4}; });
}

cudaError_t cudaDeviceSynchronize() {
  for (const auto& [handle, stream] : streams) stream->run_to(stream->end());
  return after_release();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call([&] {
    const auto made = std::make_shared<CUstream_st>();
    streams[*stream = made.get()] = made;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  end_of(stream).reach();
  streams.erase(stream);
  return after_release();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream, Site site) {
  ++controls().host_waits;
  if (!is_omitted(site)) wait_on_host(end_of(stream));
  return after_release();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, Site site) {
  if (is_omitted(site)) return cudaSuccess;
  return enqueue(stream, [recorded = *event] { recorded.reach(); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call([&] { *event = new CUevent_st; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return after_release();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream, Site site) {
  if (!is_omitted(site)) *event = end_of(stream);
  return after_release();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event, Site site) {
  return call([&] {
    if (!is_omitted(site)) wait_on_host(*event);
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *total = controls().memory_bytes;
    *free = *total - controls().held_bytes;
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int /*device*/) {
  return call([&] { *pool = reinterpret_cast<cudaMemPool_t>(&on_device); });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return call([] {});
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, size_t /*kept_bytes*/) {
  return call([] {});
}

cudaError_t cudaMallocAsync(void** memory, size_t size_bytes, cudaStream_t /*stream*/) {
  Controls& counts = controls();
  if (counts.held_bytes + size_bytes > counts.memory_bytes) return cudaErrorMemoryAllocation;
  return call([&] {
    *memory = allocate(on_device, size_bytes);
    counts.held_bytes += size_bytes;
    counts.peak_bytes = std::max(counts.peak_bytes, counts.held_bytes);
  });
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  controls().held_bytes -= on_device.at(memory);
  streams.at(stream)->queue.emplace_back([=] { release(on_device, memory); });
  return after_release();
}

cudaError_t cudaMallocHost(void** memory, size_t size_bytes) {
  return call([&] { *memory = allocate(pinned, size_bytes); });
}

cudaError_t cudaFreeHost(void* memory) {
  if (memory != nullptr) release(pinned, memory);
  return after_release();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) controls().uploaded_bytes += size_bytes;
  return enqueue(stream, [=] {
    insist(lies_in(kind == cudaMemcpyHostToDevice ? pinned : on_device, from, size_bytes),
           "a copy must be from pinned or device memory");
    insist(kind == cudaMemcpyDeviceToHost || lies_in(on_device, to, size_bytes),
           "a copy must fit in device memory");
    std::memcpy(to, from, size_bytes);
  });
}
// NOLINTEND(readability-identifier-naming)
