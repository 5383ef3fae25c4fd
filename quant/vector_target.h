#pragma once

#include <string_view>

namespace kconv {

// Highway's name for the instructions that the kernels use on this CPU, such as "AVX2" or "NEON".
std::string_view vector_target();

}  // namespace kconv
