#include "runtime/download_watch.h"

#include <algorithm>
#include <chrono>
#include <iterator>

#include "formats/checkpoint_entry.h"
#include "formats/gguf.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

// A first split with only the keys is there to be edited.
bool holds_weights(const InputFile& input) {
  if (!has_gguf_magic(*input.file)) {
    return input.name.ends_with(".safetensors") || input.name.ends_with(".bin");
  }
  const std::optional<SplitName> split = SplitName::parse(input.name);
  if (!split || split->number != 1) return true;
  std::vector<GgufTensor> tensors;
  read_gguf_header(input, tensors);
  return !tensors.empty();
}

}  // namespace

DownloadWatch::DownloadWatch(FileSystem& files, std::span<const LoadedModel* const> models,
                             Alarm alarm)
    : files_(files), downloads_(files) {
  const StreamBuffer buffer(kMiB);
  for (const LoadedModel* model : models) {
    std::vector<Downloads::Record> records;
    for (const auto& input : model->inputs()) {
      const std::optional<Downloads::Record> record = downloads_.find(input->path);
      if (!record) continue;
      records.push_back(*record);
      if (input->name == kConfigName) {
        const std::string folder = parent_path(input->path);
        if (const auto complaint =
                unfinished_download(files, folder, *record->download, model->inputs())) {
          fail(ErrorKind::kInput, *complaint);
        }
        std::ranges::move(absence_warnings(files, folder, *record->download),
                          std::back_inserter(warnings_));
      }
      if (holds_weights(*input)) {
        shards_.push_back({input->path, input.get(), *record});
        total_bytes_ += input->status.size_bytes;
      } else if (!has_published_hash(*input->file, *record->published, buffer, [](uint64_t) {})) {
        warnings_.push_back(edit_warning(input->path, *record));
      }
    }
    if (model->experts() != nullptr) add_experts(*model->experts());
    if (const auto mixture = mixture_warning(records)) warnings_.push_back(*mixture);
  }
  if (shards_.empty()) return;
  hashing_ = std::async(std::launch::async, [this, alarm = std::move(alarm)] {
    try {
      hash_shards();
    } catch (const Error& error) {
      if (alarm && !is_closing_) alarm(error);
      throw;
    }
  });
}

DownloadWatch::~DownloadWatch() { is_closing_ = true; }

void DownloadWatch::add_experts(const ExpertCache& experts) {
  for (const std::string& home : experts.homes()) {
    if (!is_folder(files_, home)) continue;
    for (const std::string& name : sorted_names(files_, home)) {
      const std::string path = join_path(home, name);
      const std::optional<Downloads::Record> record =
          name.ends_with(".bin") ? downloads_.find(path) : std::nullopt;
      if (!record) continue;
      shards_.push_back({path, nullptr, *record});
      total_bytes_ += experts.spine().geometry.file_bytes;
    }
  }
}

void DownloadWatch::hash_shards() {
  const StreamBuffer buffer(4 * kMiB);
  const auto advance = [&](uint64_t size_bytes) {
    hashed_bytes_ += size_bytes;
    Supervision{.stop = &is_closing_}.check();
  };
  for (const auto& [path, input, record] : shards_) {
    const std::unique_ptr<File> expert =
        input == nullptr ? files_.open(path, Access::kRead) : nullptr;
    if (has_published_hash(input != nullptr ? *input->file : *expert, *record.published, buffer,
                           advance)) {
      continue;
    }
    fail(ErrorKind::kInput, damage_complaint(path, {&record, 1}));
  }
}

bool DownloadWatch::is_done() const {
  return !hashing_.valid() ||
         hashing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void DownloadWatch::check() const {
  if (hashing_.valid() && is_done()) hashing_.get();
}

void DownloadWatch::wait(const Supervision& supervision) const {
  while (hashing_.valid() &&
         hashing_.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
    supervision.check();
    supervision.report({"checking the download", hashed_bytes_, total_bytes_});
  }
  check();
}

}  // namespace kconv
