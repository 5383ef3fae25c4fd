#pragma once

#include <optional>
#include <string>

namespace kconv {

// The lowest CPU quota of this process's control groups, version 1 or 2, in cores and rounded up.
// It is what "docker run --cpus" sets. /proc and /sys are looked for under `root`.
std::optional<size_t> cpu_quota(const std::string& root = "");

}  // namespace kconv
