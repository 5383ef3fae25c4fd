#pragma once

#include "runtime/checksum_watch.h"

namespace kconv {

// Checks the weights for a command that generates, and so cannot wait for a large model to be read.
// A small one is checked at once. For a large one it goes on in the background, and a damaged shard
// ends the program.
class ChecksumGuard {
 public:
  // The model must outlive it.
  explicit ChecksumGuard(const LoadedModel& loaded);

  // Waits for the rest of the check, and shows its progress.
  void finish() const;

 private:
  ChecksumWatch watch_;
};

}  // namespace kconv
