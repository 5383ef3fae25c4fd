// Owners of what the CUDA runtime hands out, and the one place where its errors become ours.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace kconv::gpu {

// A resource error that says what was being done, as in "copy weights".
void check(cudaError_t status, const char* action);

// For destructors, which cannot fail. The next download on this thread does.
void check_later(cudaError_t status) noexcept;

// Work on a stream is ordered with no other stream's, but by events.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

class Event {
 public:
  Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  operator cudaEvent_t() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

// Device memory that is taken and given back in a stream's order, so that the host waits for
// neither. Kernels may read up to the next multiple of 16 bytes, and 16 more.
class Buffer {
 public:
  Buffer(uint64_t size_bytes, cudaStream_t stream);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  uint8_t* data() const { return static_cast<uint8_t*>(data_); }
  // The stream must have waited for every other that used the memory.
  void pass_to(cudaStream_t stream) { stream_ = stream; }

 private:
  void* data_ = nullptr;
  cudaStream_t stream_;
};

// The first GPU that CUDA shows, and the stream on which all computing is done.
class Device {
 public:
  // A resource error, with the reason, if there is no usable one.
  Device();
  ~Device();

  const std::string& name() const { return identity_.name; }
  unsigned processor_count() const { return identity_.processor_count; }
  // What was free when it was opened.
  uint64_t memory_bytes() const { return memory_bytes_; }
  cudaStream_t stream() const { return stream_; }

  // For use on stream(). The device must outlive it.
  template <class T>
  std::shared_ptr<T> allocate(size_t count) {
    return std::static_pointer_cast<T>(allocate_bytes(count * sizeof(T)));
  }
  // The same for what does not grow with a batch, which is not counted as held.
  template <class T>
  std::shared_ptr<T> scratch(size_t count) const {
    const auto buffer = std::make_shared<Buffer>(count * sizeof(T), stream_);
    return {buffer, reinterpret_cast<T*>(buffer->data())};
  }
  uint64_t held_bytes() const { return held_bytes_; }
  // The most that was held since the last call.
  uint64_t take_peak_bytes();

  // Waits for all that has been computed so far.
  void download(const void* from, size_t size_bytes, void* to) const;

 private:
  struct Identity {
    Identity();

    std::string name;
    unsigned processor_count;
  };

  std::shared_ptr<void> allocate_bytes(uint64_t size_bytes);

  Identity identity_;
  Stream stream_;
  uint64_t memory_bytes_ = 0;
  uint64_t held_bytes_ = 0;
  uint64_t peak_bytes_ = 0;
};

}  // namespace kconv::gpu
