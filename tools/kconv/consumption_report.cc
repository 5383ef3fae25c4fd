#include "tools/kconv/consumption_report.h"

#include <fmt/format.h>

#include "tools/terminal/units.h"

namespace kconv {

std::vector<std::string> announce(const Consumption& consumption, bool is_dry_run) {
  const std::string_view will = is_dry_run ? "would" : "will";
  std::vector<std::string> lines;
  for (const Consumption::Shard& shard : consumption.shards) {
    const InputFile& input = *shard.input;
    if (input.status.is_consumed) continue;
    if (!shard.reason_to_keep.empty()) {
      lines.push_back(fmt::format("{} keep {}: {}", will, input.path, shard.reason_to_keep));
      continue;
    }
    lines.push_back(fmt::format("{} delete {}{} ({}, with {} download hash to check)", will,
                                input.path, shard.paths.size() > 1 ? " and its blob" : "",
                                format_size(input.status.size_bytes),
                                shard.has_download_hash ? "a" : "no"));
  }
  for (const std::string& loss : consumption.losses) {
    if (consumption.deletes()) lines.push_back(fmt::format("{} lose {}", will, loss));
  }
  return lines;
}

void add_consumption(JsonWriter& document, const Consumption& consumption) {
  document.key("source_shards").begin_array();
  for (const Consumption::Shard& shard : consumption.shards) {
    document.begin_object()
        .member("path", shard.input->path)
        .member("bytes", shard.input->status.size_bytes);
    document.member("has_download_hash", shard.has_download_hash);
    if (!shard.reason_to_keep.empty()) document.member("kept_because", shard.reason_to_keep);
    document.end();
  }
  document.end().member("losses", consumption.losses);
}

}  // namespace kconv
