#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace kconv {

// The values are the programs' exit codes.
enum class ErrorKind : uint8_t {
  kUsage = 2,
  kInput = 3,     // invalid or unsupported input
  kResource = 4,  // I/O, space, memory, locks
  kInternal = 70,
  kInterrupted = 130,
};

// The one exception type. Its message is one line: "place: cause; remedy".
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

[[noreturn]] void fail(ErrorKind kind, std::string_view text);

template <class... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::kUsage, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_input(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::kInput, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_resource(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::kResource, fmt::format(format, std::forward<Args>(args)...));
}

[[noreturn]] void fail_internal(const char* file, int line);

// Asserts one of our own invariants, in every build type. Never use it to check input.
inline void require(bool holds, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!holds) fail_internal(file, line);
}

}  // namespace kconv
