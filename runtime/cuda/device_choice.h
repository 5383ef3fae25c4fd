#pragma once

#include "runtime/cuda/cuda_backend.h"

namespace kconv {

enum class DeviceKind : uint8_t { kAuto, kCpu, kCuda };

struct ChosenDevice {
  std::unique_ptr<Backend> backend;
  std::string note;  // which was chosen and why, if there was a choice to make
};

// A GPU is used only once it has solved a small problem as the CPU does. If it cannot be used,
// kAuto takes the CPU and kCuda fails.
ChosenDevice choose_device(DeviceKind kind, const BackendOptions& options, const GpuOptions& gpu);

}  // namespace kconv
