#include "formats/gguf_draft.h"

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

GgufDraft::GgufDraft(FileSystem& files, std::string path, const GgufMetadata& metadata,
                     std::span<const GgufTensor> tensors)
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
  if (files.status(temporary)) lock(*files.open(temporary, Access::kUpdate));
  file_ = files.open(temporary, Access::kCreate);
  lock(*file_);
  try {
    file_->reserve(size_bytes);
    file_->write(0, bytes_of(header));
  } catch (...) {
    discard();
    throw;
  }
}

GgufDraft::~GgufDraft() {
  if (file_) discard();
}

void GgufDraft::discard() noexcept {
  try {
    files_.remove(temporary_beside(path_));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next run replaces it
  }
}

void GgufDraft::publish() {
  file_->sync();
  files_.rename(temporary_beside(path_), path_);
  file_.reset();
  files_.sync_directory(parent_path(path_));
}

}  // namespace kconv
