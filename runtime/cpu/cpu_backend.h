#pragma once

#include "runtime/backend.h"

namespace kconv {

// Computes in F32, with the same results on any number of threads. 0 stands for every core.
std::unique_ptr<Backend> make_cpu_backend(size_t threads);

}  // namespace kconv
