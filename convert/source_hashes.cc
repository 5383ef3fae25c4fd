#include "convert/source_hashes.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

namespace kconv {

SourceHashes::SourceHashes(FileSystem& files, const PlanSource& source)
    : source_(source), downloads_(files) {
  for (const InputFile* input : source.inputs()) records_.push_back(downloads_.find(input->path));
  // A job that has deleted a shard must be finished as it was begun.
  if (source.has_consumed()) {
    std::vector<uint32_t> consumed;
    std::vector<uint32_t> present;
    for (const InputFile* shard : source.shards()) {
      (shard->status.is_consumed ? consumed : present).push_back(shard->index);
    }
    unfinished_ = change_of_revision(records_of(consumed), records_of(present));
  }
  if (source.checkpoint == nullptr || source.shards().empty()) return;
  const Download* checked = nullptr;
  for (const auto& [input, folder] :
       {std::pair{source.shards().front(), source.folder()},
        {source.checkpoint->adapter(), source.checkpoint->own_folder()}}) {
    if (input == nullptr) continue;
    const auto& record = records_[input->index];
    if (!record) continue;
    const Download& download = *record->download;
    if (std::exchange(checked, &download) == &download) continue;
    if (!source.has_consumed() && !unfinished_) {
      unfinished_ = unfinished_download(files, folder, download, source.checkpoint->inputs());
    }
    if (unfinished_) continue;
    for (std::string& warning : absence_warnings(files, folder, download)) {
      absence_warnings_.push_back(std::move(warning));
    }
  }
}

bool SourceHashes::is_empty() const {
  return std::ranges::none_of(records_, &std::optional<Downloads::Record>::has_value);
}

std::vector<Downloads::Record> SourceHashes::records_of(std::span<const uint32_t> inputs) const {
  std::vector<Downloads::Record> found;
  for (const uint32_t input : inputs) {
    if (const std::optional<Downloads::Record>& record = records_[input]) found.push_back(*record);
  }
  return found;
}

std::string SourceHashes::command_for(std::span<const uint32_t> inputs) const {
  return command_to_fetch(records_of(inputs));
}

std::string SourceHashes::complaint(std::span<const uint32_t> inputs) const {
  return damage_complaint(source_.inputs()[inputs.front()]->path, records_of(inputs));
}

std::vector<uint32_t> SourceHashes::edited_files() const {
  if (is_empty()) return {};
  const std::vector<const InputFile*> inputs = source_.inputs();
  std::set<const InputFile*> small(inputs.begin(), inputs.end());
  for (const InputFile* input : source_.bulk_inputs()) small.erase(input);
  for (const InputFile* shard : source_.shards()) small.insert(shard);  // unless it has a tensor
  source_.for_each_tensor([&](const std::string&, std::string_view, const Shape&,
                              const Extent& data) { small.erase(data.input); });
  const StreamBuffer buffer(kMiB);
  std::vector<uint32_t> edited;
  for (uint32_t i = 0; i < inputs.size(); ++i) {
    if (published(i) == nullptr || !small.contains(inputs[i])) continue;
    if (!has_published_hash(*inputs[i]->file, *published(i), buffer, [](uint64_t) {})) {
      edited.push_back(i);
    }
  }
  return edited;
}

std::vector<std::string> SourceHashes::edit_warnings() const {
  std::vector<std::string> warnings = absence_warnings_;
  for (const uint32_t input : edited_files()) {
    if (const std::optional<Downloads::Record>& record = records_[input]) {
      warnings.push_back(edit_warning(source_.inputs()[input]->path, *record));
    }
  }
  return warnings;
}

std::optional<std::string> SourceHashes::mixture_warning() const {
  std::vector<Downloads::Record> found;
  for (const std::optional<Downloads::Record>& record : records_) {
    if (record) found.push_back(*record);
  }
  return kconv::mixture_warning(found);
}

}  // namespace kconv
