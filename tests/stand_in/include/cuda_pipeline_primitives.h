#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are CUDA's
void __pipeline_memcpy_async(uint4* shared, const uint4* global, size_t size_bytes);
void __pipeline_commit();
void __pipeline_wait_prior(size_t pending, stand_in::Site site = stand_in::Site::current());
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
