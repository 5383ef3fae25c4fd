#include "convert/executor/zero_report.h"

#include <algorithm>
#include <map>

#include "convert/graph/leaves.h"
#include "convert/text.h"

namespace kconv {
namespace {

constexpr uint64_t kLongRunBytes = 128 * kKiB;
constexpr size_t kMostNamed = 3;

bool is_often_zero(const std::string& name, const Extent& data) {
  return data.size_bytes < 16 || contains(name, "bias") || contains(name, "zero") ||
         contains(name, "g_idx");
}

// The longest part of `data` that is in one of the ranges, which are joined.
SourceRange longest_within(std::span<const SourceRange> ranges, const Extent& data) {
  const uint32_t source = data.input->index;
  SourceRange longest{};
  for (auto range = std::ranges::upper_bound(
           ranges, std::pair(source, data.offset_bytes), {},
           [](const SourceRange& one) { return std::pair(one.source, one.end_bytes()); });
       range != ranges.end() && range->source == source && range->offset_bytes < data.end_bytes();
       ++range) {
    const uint64_t start = std::max(range->offset_bytes, data.offset_bytes);
    const uint64_t size_bytes = std::min(range->end_bytes(), data.end_bytes()) - start;
    if (size_bytes > longest.size_bytes) longest = {source, start, size_bytes};
  }
  return longest;
}

}  // namespace

std::vector<ZeroFinding> describe_zeros(const PlanSource& source,
                                        const std::vector<SourceRange>& zeros) {
  std::vector<ZeroFinding> findings;
  if (zeros.empty()) return findings;
  const std::vector<SourceRange> ranges = joined(zeros);
  std::map<uint32_t, size_t> counts;
  source.for_each_tensor(
      [&](const std::string& name, std::string_view, const Shape&, const Extent& data) {
        const SourceRange run = longest_within(ranges, data);
        const bool is_whole = run.size_bytes == data.size_bytes;
        if (is_often_zero(name, data) || (!is_whole && run.size_bytes < kLongRunBytes) ||
            ++counts[run.source] > kMostNamed) {
          return;
        }
        findings.push_back(
            {run.source,
             fmt::format("{} {}, as a broken download leaves it; run \"kconv verify --checksums\" "
                         "on the source",
                         origin_of(name, data),
                         is_whole ? "is all zeros"
                                  : fmt::format("has {} bytes of zeros from byte {} of the file",
                                                run.size_bytes, run.offset_bytes))});
      });
  const std::vector<const InputFile*> inputs = source.inputs();
  for (const auto& [index, count] : counts) {
    if (count <= kMostNamed) continue;
    findings.push_back({index, fmt::format("{}: has zeros in {} more of its tensors",
                                           inputs[index]->path, count - kMostNamed)});
  }
  std::ranges::stable_sort(findings, {}, &ZeroFinding::source);
  return findings;
}

}  // namespace kconv
