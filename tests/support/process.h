#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "formats/json.h"

namespace kconv {

// A sanitizer's own memory and time then count as the programs'.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kIsSanitized = true;
#else
inline constexpr bool kIsSanitized = false;
#endif

struct Outcome {
  int status;  // the exit code, or 128 and the signal
  std::string out;
  std::string err;

  Json json() const { return Json::parse(out, "standard output"); }
};

// One of our programs, from the folder that holds the tests.
class Process {
 public:
  // `prelude` is shell text that runs first, such as a ulimit.
  explicit Process(std::vector<std::string> command, const std::string& prelude = ":");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void send(int signal) const;
  // Waits until it has written `text` to either stream or has ended, and returns what it wrote so
  // far, with a status of 0.
  Outcome wait_for(std::string_view text) const;
  Outcome wait();

 private:
  int out_;
  int err_;
  pid_t id_ = 0;
};

inline Outcome run(std::vector<std::string> command) { return Process(std::move(command)).wait(); }

}  // namespace kconv
