#include "runtime/checksum_watch.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "formats/checkpoint_entry.h"
#include "formats/gguf.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

constexpr uint64_t kWatchReadBytes = 4 * kMiB;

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

ChecksumWatch::ChecksumWatch(FileSystem& files, std::span<const LoadedModel* const> models,
                             Alarm alarm)
    : files_(files), downloads_(files) {
  for (const LoadedModel* model : models) {
    add_written(*model, add_downloads(*model));
    if (model->experts() != nullptr) add_experts(*model->experts(), model->inputs().front()->path);
  }
  if (shards_.empty() && written_.empty()) return;
  hashing_ = std::async(std::launch::async, [this, alarm = std::move(alarm)] {
    try {
      const StreamBuffer buffer(kWatchReadBytes + kStreamAlignment);
      hash_shards(buffer);
      hash_pieces(buffer);
    } catch (const Error& error) {
      if (alarm && !is_closing_) alarm(error);
      throw;
    }
  });
}

ChecksumWatch::~ChecksumWatch() { is_closing_ = true; }

std::vector<const InputFile*> ChecksumWatch::add_downloads(const LoadedModel& model) {
  const StreamBuffer buffer(kMiB);
  std::vector<Downloads::Record> records;
  std::vector<const InputFile*> others;
  const Download* checked = nullptr;
  for (const auto& input : model.inputs()) {
    const std::optional<Downloads::Record> record = downloads_.find(input->path);
    if (!record) {
      others.push_back(input.get());
      continue;
    }
    records.push_back(*record);
    if ((input->name == kConfigName || input->name == kAdapterConfigName) &&
        std::exchange(checked, record->download) != record->download) {
      const std::string folder = parent_path(input->path);
      if (const auto complaint =
              unfinished_download(files_, folder, *record->download, model.inputs())) {
        fail(ErrorKind::kInput, *complaint);
      }
      add_warnings(absence_warnings(files_, folder, *record->download));
    }
    if (holds_weights(*input)) {
      shards_.push_back({input->path, input.get(), *record});
      total_bytes_ += input->status.size_bytes;
    } else if (!has_published_hash(*input->file, *record->published, buffer, [](uint64_t) {})) {
      warnings_.push_back(edit_warning(input->path, *record));
    }
  }
  if (const auto mixture = mixture_warning(records)) warnings_.push_back(*mixture);
  return others;
}

void ChecksumWatch::add_written(const LoadedModel& model,
                                std::span<const InputFile* const> inputs) {
  if (inputs.empty()) return;
  const PlanSource source = model.source();
  if (model.experts() == nullptr) {
    add_pieces(source, {files_, source, inputs});
    add_warnings(own_edit_warnings(files_, source));
    add_warnings(earlier_zeros(files_, source));
    return;
  }
  const auto add_part = [&](const std::string& part, const InputFile* file) {
    if (std::ranges::count(inputs, file) == 0) return;
    add_pieces(source, {files_, part, {&file, 1}});
    std::vector<const InputFile*> own{file};
    const auto is_settings = [&](const InputFile* input) { return input->path == part + ".json"; };
    std::ranges::copy_if(inputs, std::back_inserter(own), is_settings);
    add_warnings(SourceManifest(files_, part, own).edit_warnings());
  };
  add_part(model.inputs().front()->path, model.inputs().front().get());
  if (const InputFile* indexer = model.indexer_file()) {
    add_part(indexer->path.substr(0, indexer->path.rfind(".bin")), indexer);
  }
}

void ChecksumWatch::add_pieces(const PlanSource& source, SourceManifest manifest) {
  Written written{source, manifest.path};
  manifest.for_each_weight_piece(source, [&](const Extent& place, const Hash& hash) {
    written.pieces.emplace_back(place, hash);
    total_bytes_ += place.size_bytes;
  });
  if (!written.pieces.empty()) written_.push_back(std::move(written));
}

void ChecksumWatch::add_warnings(const std::vector<std::string>& warnings) {
  warnings_.insert(warnings_.end(), warnings.begin(), warnings.end());
}

void ChecksumWatch::add_experts(ExpertCache& experts, const std::string& spine_path) {
  experts.check_against({files_, experts.homes(), spine_path});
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

void ChecksumWatch::advance(uint64_t size_bytes) {
  hashed_bytes_ += size_bytes;
  Supervision{.stop = &is_closing_}.check();
}

void ChecksumWatch::hash_shards(const StreamBuffer& buffer) {
  for (const auto& [path, input, record] : shards_) {
    const std::unique_ptr<File> expert =
        input == nullptr ? files_.open(path, Access::kRead) : nullptr;
    if (has_published_hash(input != nullptr ? *input->file : *expert, *record.published, buffer,
                           [&](uint64_t size_bytes) { advance(size_bytes); })) {
      continue;
    }
    fail(ErrorKind::kInput, damage_complaint(path, {&record, 1}));
  }
}

void ChecksumWatch::hash_pieces(const StreamBuffer& buffer) {
  for (const Written& written : written_) {
    for (const auto& [place, hash] : written.pieces) {
      Hasher hasher;
      for (uint64_t at = place.offset_bytes; at < place.end_bytes(); at += kWatchReadBytes) {
        const MutableBytes bytes =
            buffer.for_transfer(at, std::min(kWatchReadBytes, place.end_bytes() - at));
        place.input->file->stream_in(at, bytes);
        hasher.add(bytes);
        advance(bytes.size());
      }
      if (hasher.result() != hash) refuse_wrong_checksum(written.source, place, written.manifest);
    }
  }
}

bool ChecksumWatch::is_done() const {
  return !hashing_.valid() ||
         hashing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void ChecksumWatch::check() const {
  if (hashing_.valid() && is_done()) hashing_.get();
}

void ChecksumWatch::wait(const Supervision& supervision) const {
  while (hashing_.valid() &&
         hashing_.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
    supervision.check();
    supervision.report({"checking the weights", hashed_bytes_, total_bytes_});
  }
  check();
}

}  // namespace kconv
