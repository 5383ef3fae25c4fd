#include "formats/shape.h"

namespace kconv {

std::optional<uint64_t> checked_element_count(const Shape& shape) {
  // An empty tensor's other dimensions get multiplied too, to give its rows.
  uint64_t product = 1;
  for (const uint64_t size : shape) {
    if (size == 0) continue;
    if (__builtin_mul_overflow(product, size, &product) || product >> 57 != 0) return std::nullopt;
  }
  return element_count(shape);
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
