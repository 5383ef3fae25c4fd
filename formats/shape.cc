#include "formats/shape.h"

namespace kconv {

std::optional<uint64_t> checked_element_count(const Shape& shape) {
  uint64_t count = 1;
  for (const uint64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count) || count >> 57 != 0) return std::nullopt;
  }
  return count;
}

uint64_t element_count(const Shape& shape) {
  uint64_t count = 1;
  for (const uint64_t size : shape) count *= size;
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const uint64_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

}  // namespace kconv
