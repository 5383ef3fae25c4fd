#include "tests/support/watched_files.h"

namespace kconv {
namespace {

class WatchedFile final : public File {
 public:
  WatchedFile(WatchedFiles& files, std::string path, std::unique_ptr<File> real)
      : files_(files), path_(std::move(path)), real_(std::move(real)) {}

  FileStatus status() const override { return real_->status(); }
  void read(uint64_t offset, MutableBytes into) const override { real_->read(offset, into); }
  void stream_in(uint64_t offset, MutableBytes into) const override {
    real_->stream_in(offset, into);
  }
  void write(uint64_t offset, Bytes data) override { after("write").write(offset, data); }
  void stream_out(uint64_t offset, Bytes data) override {
    after("stream").stream_out(offset, data);
  }
  void reserve(uint64_t size_bytes) override { after("reserve").reserve(size_bytes); }
  void extend(uint64_t size_bytes) override {
    File& file = after("extend");
    files_.pretends_no_holes ? file.write(0, bytes_of(std::string(size_bytes, 'x')))
                             : file.extend(size_bytes);
  }
  void sync() override { after("sync").sync(); }
  bool try_lock(Lock kind) override { return real_->try_lock(kind); }
  Bytes map() const override { return real_->map(); }

 private:
  File& after(std::string_view operation) {
    files_.notify(operation, path_);
    return *real_;
  }

  WatchedFiles& files_;
  std::string path_;
  std::unique_ptr<File> real_;
};

}  // namespace

void WatchedFiles::notify(std::string_view operation, const std::string& path) {
  const std::lock_guard lock(mutex_);
  if (before) before(operation, path);
}

std::unique_ptr<File> WatchedFiles::open(const std::string& path, Access access) {
  if (access == Access::kCreate) notify("create", path);
  return std::make_unique<WatchedFile>(*this, path, real().open(path, access));
}

std::optional<FileStatus> WatchedFiles::status(const std::string& path) {
  std::optional<FileStatus> found = real().status(path);
  if (found && path == pretended_mount_point) ++found->mount;
  return found;
}

void WatchedFiles::rename(const std::string& from, const std::string& to) {
  notify("rename", to);
  real().rename(from, to);
}

void WatchedFiles::remove(const std::string& path) {
  if (real().status(path)) notify("remove", path);
  real().remove(path);
}

void WatchedFiles::sync_directory(const std::string& path) {
  notify("sync_directory", path);
  real().sync_directory(path);
}

}  // namespace kconv
