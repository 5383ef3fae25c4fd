#include "convert/cpu_quota.h"

#include <algorithm>
#include <fstream>

#include "convert/text.h"
#include "quant/bytes.h"

namespace kconv {
namespace {

// No limit is spelled "max" in version 2, and -1 in version 1.
std::optional<size_t> quota_of_group(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return divide_up(quota, period);
}

}  // namespace

std::optional<size_t> cpu_quota(const std::string& root) {
  std::optional<size_t> lowest;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 has one hierarchy, which names none.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && !contains("," + controllers + ",", ",cpu,")) continue;
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // A parent's limit binds too, and in a container the mount is the group itself.
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      if (const auto quota = quota_of_group(mount + path)) {
        lowest = std::min(*quota, lowest.value_or(*quota));
      }
    }
  }
  return lowest;
}

}  // namespace kconv
