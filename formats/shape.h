#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kconv {

// Outermost dimension first, as in PyTorch. GGUF's reversed order never leaves its reader and
// writer.
using Shape = std::vector<uint64_t>;

// Empty if the count is so large that its size in bits might overflow.
std::optional<uint64_t> checked_element_count(const Shape& shape);
uint64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);

}  // namespace kconv
