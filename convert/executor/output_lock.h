#pragma once

#include <deque>

#include "convert/plan.h"
#include "formats/journal.h"

namespace kconv {

// Keeps other writers away from a plan's artifact and expert folders, whatever manifests they use.
// Its files are empty, and go when it does.
class OutputLock {
 public:
  // A resource error if another process is in the way.
  OutputLock(FileSystem& files, const Plan& plan, Lock kind);

 private:
  std::deque<Journal> locks_;
};

}  // namespace kconv
