// A template comes with a download, so whatever it asks for is counted.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>

namespace kconv::jinja {

// What Python would raise, or a limit. The message is only the cause.
struct TemplateError : std::runtime_error {
  using std::runtime_error::runtime_error;
  size_t line = 0;  // from 1, once it is known
};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw TemplateError(fmt::format(format, std::forward<Args>(args)...));
}

// How deep syntax, calls and values may nest.
inline constexpr size_t kMostDepth = 256;
// Work is counted in bytes that are made or scanned. A step or an item counts as this many.
inline constexpr uint64_t kStepBytes = 32;

// While one lives, the work of its thread is limited.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
};

void spend(uint64_t bytes);

// Counts a level of recursion while it lives.
class Nesting {
 public:
  Nesting();
  ~Nesting();
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
};

}  // namespace kconv::jinja
