#include "formats/jinja/budget.h"

namespace kconv::jinja {
namespace {

constexpr uint64_t kMostWorkBytes = uint64_t{1} << 29;

thread_local uint64_t bytes_left = UINT64_MAX;
thread_local size_t levels = 0;

}  // namespace

Budget::Budget() { bytes_left = kMostWorkBytes; }
Budget::~Budget() { bytes_left = UINT64_MAX; }

void spend(uint64_t bytes) {
  if (bytes > bytes_left) refuse("it takes too much time or memory");
  bytes_left -= bytes;
}

Nesting::Nesting() {
  spend(kStepBytes);
  if (levels == kMostDepth) refuse("it nests more than {} deep", kMostDepth);
  ++levels;
}

Nesting::~Nesting() { --levels; }

}  // namespace kconv::jinja
