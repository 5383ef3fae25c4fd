#include "tools/krun/checksum_guard.h"

#include <array>
#include <cstdlib>

#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"

namespace kconv {
namespace {

// A few seconds of hashing.
constexpr uint64_t kMostAwaitedBytes = 2 * kGiB;

// These commands write no files, so there is nothing to put away.
[[noreturn]] void end_program(const Error& error) {
  print_diagnostic(error.what());
  std::_Exit(static_cast<int>(error.kind()));
}

}  // namespace

ChecksumGuard::ChecksumGuard(const LoadedModel& loaded)
    : watch_(system_files(), std::array{&loaded}, end_program) {
  for (const std::string& warning : watch_.warnings()) print_diagnostic("warning: " + warning);
  if (watch_.total_bytes() <= kMostAwaitedBytes) watch_.wait({});
}

void ChecksumGuard::finish() const { watch_.wait(ProgressDisplay().supervision()); }

}  // namespace kconv
