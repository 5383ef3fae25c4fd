#pragma once

#include "formats/gguf.h"

namespace kconv {

// A GGUF whose tensors are filled in any order, and may be read back. It carries its name only once
// it is published, and leaves nothing behind otherwise.
class GgufDraft {
 public:
  // Claims the space. Refuses if another process is writing the same path.
  GgufDraft(FileSystem& files, std::string path, const GgufMetadata& metadata,
            std::span<const GgufTensor> tensors);
  GgufDraft(const GgufDraft&) = delete;
  GgufDraft& operator=(const GgufDraft&) = delete;
  ~GgufDraft();

  // `tensor` is a place in the list.
  void write(size_t tensor, uint64_t offset_bytes, Bytes data) {
    file_->write(starts_.at(tensor) + offset_bytes, data);
  }
  void read(size_t tensor, MutableBytes into) const { file_->read(starts_.at(tensor), into); }
  void publish();

 private:
  void discard() noexcept;

  FileSystem& files_;
  std::string path_;
  std::unique_ptr<File> file_;  // null once published
  std::vector<uint64_t> starts_;
};

}  // namespace kconv
