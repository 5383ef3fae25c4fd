#include "formats/gguf_draft.h"

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

GgufDraft::GgufDraft(FileSystem& files, std::string path, const GgufMetadata& metadata,
                     std::span<const GgufTensor> tensors, Leftover leftover)
    : files_(files), path_(std::move(path)) {
  const std::string header = gguf_header(metadata, tensors);
  uint64_t size_bytes = header.size();
  for (const GgufTensor& tensor : tensors) {
    starts_.push_back(size_bytes);
    size_bytes += round_up(tensor.size_bytes(), kGgufAlignment);
  }
  const auto lock = [&](File& file) {
    if (file.try_lock(Lock::kExclusive)) return;
    fail_resource("{}: is being written by another run; wait for it, or choose another output",
                  path_);
  };
  const std::string temporary = temporary_beside(path_);
  if (const std::optional<FileStatus> old = files.status(temporary)) {
    file_ = files.open(temporary, Access::kUpdate);
    lock(*file_);
    is_reused_ = leftover == Leftover::kReuse && old->size_bytes == size_bytes && old->names == 1 &&
                 !files.read_link(temporary) && file_starts_with(*file_, header);
    // What a failed sync dropped can still be read, so the header is written again.
    if (is_reused_) {
      file_->write(0, bytes_of(header));
      return;
    }
  }
  file_ = files.open(temporary, Access::kCreate);
  lock(*file_);
  try {
    file_->reserve(size_bytes);
    file_->write(0, bytes_of(header));
  } catch (...) {
    remove_if_possible(files, temporary);
    throw;
  }
}

GgufDraft::~GgufDraft() {
  if (file_ && !is_kept_) remove_if_possible(files_, temporary_beside(path_));
}

void GgufDraft::publish() {
  file_->sync();
  files_.rename(temporary_beside(path_), path_);
  file_.reset();
  files_.sync_directory(parent_path(path_));
}

bool starts_with_type(const File& file, std::string_view type) {
  constexpr uint64_t kFirstKeyAt = 24;
  GgufMetadata metadata;
  metadata.set_string("general.type", type);
  const std::string header = gguf_header(metadata, {});
  const std::string key =
      header.substr(kFirstKeyAt, header.rfind(type) + type.size() - kFirstKeyAt);
  std::string found(key.size(), '\0');
  if (file.status().size_bytes < kFirstKeyAt + key.size() || !has_gguf_magic(file)) return false;
  file.read(kFirstKeyAt, writable_bytes(std::span(found)));
  return found == key;
}

void remove_if_possible(FileSystem& files, const std::string& path) noexcept {
  try {
    files.remove(path);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace kconv
