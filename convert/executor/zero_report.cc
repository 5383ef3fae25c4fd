#include "convert/executor/zero_report.h"

#include <algorithm>
#include <map>

#include "convert/text.h"
#include "formats/parse_number.h"

namespace kconv {
namespace {

constexpr uint64_t kLongRunBytes = 128 * kKiB;
constexpr size_t kMostNamed = 3;

bool is_often_zero(const std::string& name, const SourceRange& data) {
  return data.size_bytes < 16 || contains(name, "bias") || contains(name, "zero") ||
         contains(name, "g_idx");
}

// The longest part of `data` that is in one of the ranges, which are joined.
SourceRange longest_within(std::span<const SourceRange> ranges, const SourceRange& data) {
  const uint32_t source = data.source;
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

// Is shown each tensor of a source.
class ZeroFinder {
 public:
  ZeroFinder(std::vector<SourceRange> zeros, std::string_view remedy)
      : ranges_(joined(std::move(zeros))), remedy_(remedy) {}

  void add(const std::string& file, const std::string& name, const SourceRange& data) {
    const SourceRange run = longest_within(ranges_, data);
    const bool is_whole = run.size_bytes == data.size_bytes;
    if (is_often_zero(name, data) || (!is_whole && run.size_bytes < kLongRunBytes) ||
        ++counts_[file] > kMostNamed) {
      return;
    }
    const std::string what = is_whole
                                 ? "is all zeros"
                                 : fmt::format("has {} bytes of zeros from byte {} of the file",
                                               run.size_bytes, run.offset_bytes);
    findings_.push_back(
        {name, fmt::format("{}: tensor \"{}\" {}, as a broken download leaves it; {}", file, name,
                           what, remedy_)});
  }

  std::vector<ZeroFinding> finish() {
    for (const auto& [file, count] : counts_) {
      if (count <= kMostNamed) continue;
      findings_.push_back(
          {"", fmt::format("{}: has zeros in {} more of its tensors", file, count - kMostNamed)});
    }
    return std::move(findings_);
  }

 private:
  std::vector<SourceRange> ranges_;
  std::string_view remedy_;
  std::map<std::string, size_t> counts_;
  std::vector<ZeroFinding> findings_;
};

// Of a manifest's "tensor" record, whose shape is written as "[2, 3]".
SourceRange recorded_data(const RecordReader& record) {
  const std::string shape = record.text(5);
  uint64_t count = 1;
  for (size_t at = 1, end = 0; at + 1 < shape.size(); at = end + 2) {
    end = std::min(shape.find(',', at), shape.size() - 1);
    count *= parse_number<uint64_t>(std::string_view(shape).substr(at, end - at)).value_or(0);
  }
  const std::string type = record.text(4);
  const auto codec = std::ranges::find(kCodecs, type, &Codec::name);
  const Dtype* dtype = find_dtype(type);
  if (dtype == nullptr && codec == kCodecs.end()) record.refuse();
  return {read_source_number(record), record.number(2),
          dtype != nullptr ? count * dtype->bits / 8 : codec->bytes_for(count)};
}

}  // namespace

std::vector<ZeroFinding> suspect_zeros(const JobContext& job, std::vector<SourceRange> zeros) {
  std::erase_if(zeros, [&](const SourceRange& range) {
    return job.downloads.hashes().published(range.source) != nullptr;
  });
  return suspect_zeros(job.plan.source, std::move(zeros));
}

std::vector<ZeroFinding> suspect_zeros(const PlanSource& source, std::vector<SourceRange> zeros) {
  if (zeros.empty()) return {};
  ZeroFinder finder(std::move(zeros), "compare that file with its publisher's");
  source.for_each_tensor(
      [&](const std::string& name, std::string_view, const Shape&, const Extent& data) {
        finder.add(data.input->path, name, {data.input->index, data.offset_bytes, data.size_bytes});
      });
  return finder.finish();
}

std::vector<std::string> recorded_zeros(FileSystem& files, const std::string& manifest) {
  ManifestReader reader(files, manifest);
  const ManifestHead& head = reader.head();
  if (head.zeros.empty()) return head.earlier_zeros;
  ZeroFinder finder(head.zeros, "compare that file of the source with its publisher's");
  const auto add_tensor = [&](const RecordReader& record) {
    if (record.tag() != "tensor") return;
    const SourceRange data = recorded_data(record);
    if (data.source >= head.sources.size()) record.refuse();
    finder.add(head.sources[data.source].name, record.text(3), data);
  };
  reader.for_each_piece([](const ManifestPiece&) {}, add_tensor);
  std::vector<std::string> warnings = head.earlier_zeros;
  for (ZeroFinding& finding : finder.finish()) warnings.push_back(std::move(finding.message));
  return warnings;
}

}  // namespace kconv
