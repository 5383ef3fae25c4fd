#pragma once

#include "runtime/backend.h"

namespace kconv {

// Gives the same results on any number of threads.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);

}  // namespace kconv
