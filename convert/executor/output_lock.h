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
  // For one file that is written without a plan, and could have the name of a job's.
  OutputLock(FileSystem& files, const std::string& path);

  // Takes the locks that wait for a folder to be made, which a job that is refused must not leave.
  void take_the_rest();

 private:
  void take(const std::string& place);

  FileSystem& files_;
  Lock kind_;
  std::vector<std::string> postponed_;
  std::deque<Journal> locks_;
};

}  // namespace kconv
