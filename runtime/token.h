#pragma once

#include <cstdint>

namespace kconv {

// A place in a model's vocabulary.
using Token = uint32_t;

}  // namespace kconv
