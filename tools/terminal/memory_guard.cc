#include "tools/terminal/memory_guard.h"

#include <chrono>
#include <cstdlib>

#include "convert/lanes.h"
#include "quant/bytes.h"
#include "quant/error.h"
#include "tools/terminal/output.h"

namespace kconv {

MemoryGuard::MemoryGuard(uint64_t limit_bytes, const std::string& remedy) {
  // Any work needs this much more once its model is open, so none that would fit is stopped.
  constexpr uint64_t kWorkBytes = 24 * kMiB;
  const auto has_room = [limit_bytes] { return peak_resident_bytes() + kWorkBytes <= limit_bytes; };
  // No model fits such a limit. Going on lets the refusal name the least that this one needs.
  if (!has_room()) return;
  watcher_ = std::jthread([=](const std::stop_token& stop) {
    while (has_room()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (stop.stop_requested()) return;
    }
    print_diagnostic(fmt::format("--max-memory: {} bytes have no room to open this model; {}",
                                 limit_bytes, remedy));
    std::_Exit(static_cast<int>(ErrorKind::kUsage));
  });
}

}  // namespace kconv
