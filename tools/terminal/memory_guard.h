#pragma once

#include <cstdint>
#include <string>
#include <thread>

namespace kconv {

// While it lives, ends the program with a usage error before --max-memory is passed. It is for the
// time in which a model is opened: nothing is written yet, and what that takes cannot be foreseen.
class MemoryGuard {
 public:
  MemoryGuard(uint64_t limit_bytes, const std::string& remedy);

 private:
  std::jthread watcher_;
};

}  // namespace kconv
