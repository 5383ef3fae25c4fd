#pragma once

#include <chrono>
#include <deque>
#include <string>

#include "convert/lanes.h"

namespace kconv {

// A bar with rate and time left on a terminal, and a line now and then in a log.
class ProgressDisplay {
 public:
  ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { clear(); }

  // Erases the bar, until the next report.
  void clear();

  // Reports to this display, and stops on Ctrl-C. Must not outlive it.
  Supervision supervision();

 private:
  using Clock = std::chrono::steady_clock;
  struct Sample {
    Clock::time_point time;
    uint64_t done;
  };

  void update(const Progress& progress);
  double rate() const;

  bool is_terminal_;
  bool is_drawn_ = false;
  std::string activity_;
  std::deque<Sample> recent_;
  Clock::time_point last_logged_ = Clock::now();
};

// At most `columns` characters, or without a bar if that is 0.
std::string progress_line(const Progress& progress, double rate, size_t columns);

}  // namespace kconv
