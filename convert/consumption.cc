#include "convert/consumption.h"

#include <map>

#include "convert/text.h"
#include "formats/checkpoint_entry.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

// A blob may serve other revisions and, through a second link, other repositories.
void keep_shared_blobs(FileSystem& files, const Download& download,
                       std::span<Consumption::Shard> shards) {
  for (const std::string& repository : sorted_names(files, download.cache)) {
    const std::string snapshots = fmt::format("{}/{}/snapshots", download.cache, repository);
    if (!is_folder(files, snapshots)) continue;
    for (const std::string& name : files_below(files, snapshots)) {
      const std::string path = join_path(snapshots, name);
      const std::optional<FileStatus> status =
          files.read_link(path) ? files.status(path) : std::nullopt;
      for (Consumption::Shard& shard : shards) {
        const std::string& own = shard.input->path;
        if (!status || !status->same_file(shard.input->status) ||
            (file_name(own) == file_name(path) &&
             same_place(parent_path(own), parent_path(path)))) {
          continue;
        }
        shard.reason_to_keep = path + " uses it too";
      }
    }
  }
}

Consumption::Shard survey_shard(FileSystem& files, const Download& download,
                                const InputFile& input) {
  Consumption::Shard shard{&input, {input.path}};
  const std::string target = files.follow_links(input.path);
  while (named_path(shard.paths.front()) != target) {
    shard.paths.insert(shard.paths.begin(), files.read_link(shard.paths.front()).value_or(target));
  }
  const bool is_in_cache =
      !download.cache.empty() && stays_inside(relative_path(target, download.cache));
  if (shard.paths.size() > 1 && !is_in_cache) {
    shard.reason_to_keep = fmt::format("it is a link to {}, which may have other uses", target);
  }
  if (const PublishedFile* published = download.find(input.name)) shard.published = *published;
  return shard;
}

std::vector<std::string> losses_of(const Plan& plan) {
  std::vector<std::string> losses;
  std::map<std::string_view, uint64_t> rounded;
  for (const Section& section : plan.sections) {
    if (section.is_tensor && !section.is_lossless()) ++rounded[section.type()];
  }
  losses.reserve(rounded.size() + plan.dropped.size() + 1);
  for (const auto& [type, count] : rounded) {
    losses.push_back(
        fmt::format("the exact values of {} stored as {}", count_of(count, "tensor"), type));
  }
  for (const DroppedTensors& dropped : plan.dropped) {
    losses.push_back(
        fmt::format("{} left out: {}", count_of(dropped.count, "tensor"), dropped.rule));
  }
  losses.emplace_back(
      "the source's own files, which --force, --repair and \"verify --source\" need");
  return losses;
}

}  // namespace

Consumption::Consumption(FileSystem& files, ConsumableFiles& source_files, const Plan& plan)
    : source(source_files), download(files, plan.source.folder()), losses(losses_of(plan)) {
  std::map<uint32_t, size_t> by_index;
  for (const InputFile* input : plan.source.shards()) {
    by_index[input->index] = shards.size();
    shards.push_back(survey_shard(files, download, *input));
  }
  const StreamBuffer buffer(kMiB);
  for (const InputFile* input : plan.source.inputs()) {
    const PublishedFile* published = download.find(input->name);
    if (published == nullptr || input == plan.source.imatrix || by_index.contains(input->index)) {
      continue;
    }
    if (!has_published_hash(*input->file, *published, buffer, [](uint64_t) {})) {
      changed_files.push_back(input->path);
    }
  }
  if (!download.cache.empty()) keep_shared_blobs(files, download, shards);
  for (uint32_t i = 0; i < plan.pieces.size(); ++i) {
    for (const Extent& read : reads_of(plan, plan.pieces[i])) {
      const auto found = by_index.find(read.input->index);
      if (found == by_index.end()) continue;
      std::vector<uint32_t>& pieces = shards[found->second].pieces;
      if (pieces.empty() || pieces.back() != i) pieces.push_back(i);
    }
  }
  for (Shard& shard : shards) {
    if (shard.pieces.empty()) shard.reason_to_keep = "nothing is made from it";
  }
}

}  // namespace kconv
