#include "formats/zero_ranges.h"

#include <algorithm>
#include <array>
#include <utility>

namespace kconv {

std::vector<SourceRange> joined(std::vector<SourceRange> ranges) {
  std::ranges::sort(ranges);
  std::vector<SourceRange> result;
  for (const SourceRange& range : ranges) {
    if (result.empty() || result.back().source != range.source ||
        result.back().end_bytes() < range.offset_bytes) {
      result.push_back(range);
    }
    SourceRange& last = result.back();
    last.size_bytes = std::max(last.size_bytes, range.end_bytes() - last.offset_bytes);
  }
  return result;
}

void ZeroRanges::scan(uint32_t source, uint64_t offset, Bytes bytes) {
  constexpr uint64_t kStride = 32 * kKiB;
  static constexpr std::array<uint8_t, 4 * kKiB> kPage{};
  const auto is_zero = [&](uint64_t at) {
    return std::memcmp(&bytes[at], kPage.data(), std::min(kPage.size(), bytes.size() - at)) == 0;
  };
  for (uint64_t at = 0; at < bytes.size(); at = round_down(at, kStride) + kStride) {
    uint64_t start = at;
    while (at < bytes.size() && is_zero(at)) at = std::min(at + kPage.size(), bytes.size());
    if (at == start) continue;
    while (start != 0 && is_zero(start - kPage.size())) start -= kPage.size();
    if (at - start < std::min(2 * kStride, bytes.size())) continue;
    const std::lock_guard lock(mutex_);
    found_.push_back({source, offset + start, at - start});
  }
}

std::vector<SourceRange> ZeroRanges::take() {
  const std::lock_guard lock(mutex_);
  return joined(std::exchange(found_, {}));
}

}  // namespace kconv
