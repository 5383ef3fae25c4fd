#pragma once

#include "formats/gguf.h"

namespace kconv {

// A GGUF whose tensors are filled in any order, and may be read back. It carries its name only once
// it is published, and otherwise leaves nothing behind unless it is to be kept.
class GgufDraft {
 public:
  // What to do with a stopped run's draft that has the same keys and tensors.
  enum class Leftover : uint8_t { kReplace, kReuse };

  // Claims the space. Refuses if another process is writing the same path.
  GgufDraft(FileSystem& files, std::string path, const GgufMetadata& metadata,
            std::span<const GgufTensor> tensors, Leftover leftover = Leftover::kReplace);
  GgufDraft(const GgufDraft&) = delete;
  GgufDraft& operator=(const GgufDraft&) = delete;
  ~GgufDraft();

  bool is_reused() const { return is_reused_; }
  void keep(bool is_kept) { is_kept_ = is_kept; }

  // `tensor` is a place in the list.
  void write(size_t tensor, uint64_t offset_bytes, Bytes data) {
    file_->write(starts_.at(tensor) + offset_bytes, data);
  }
  void read(size_t tensor, MutableBytes into, uint64_t offset_bytes = 0) const {
    file_->read(starts_.at(tensor) + offset_bytes, into);
  }
  void sync() { file_->sync(); }
  void publish();

 private:
  FileSystem& files_;
  std::string path_;
  std::unique_ptr<File> file_;  // null once published
  std::vector<uint64_t> starts_;
  bool is_reused_ = false;
  bool is_kept_ = false;
};

// Whether it is a GGUF whose first key, "general.type", has this value. The rest may be damaged.
bool starts_with_type(const File& file, std::string_view type);

// For a temporary, which the next run would replace anyway.
void remove_if_possible(FileSystem& files, const std::string& path) noexcept;

}  // namespace kconv
