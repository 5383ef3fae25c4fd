#pragma once

#include <functional>
#include <mutex>

#include "formats/io/file_system.h"

namespace kconv {

// The real filesystem, with a call before each operation that changes it. The call may throw.
class WatchedFiles final : public FileSystem {
 public:
  // `operation` is create, write, stream, reserve, extend, sync, rename, remove or sync_directory.
  // A rename gives the new path. Calls do not overlap.
  std::function<void(std::string_view operation, const std::string& path)> before;
  std::optional<uint64_t> pretended_free_bytes;
  bool pretends_read_only = false;
  bool pretends_no_holes = false;
  std::string pretended_mount_point;

  void notify(std::string_view operation, const std::string& path);

  std::unique_ptr<File> open(const std::string& path, Access access) override;
  std::unique_ptr<Directory> open_directory(const std::string& path) override {
    return real_.open_directory(path);
  }
  std::optional<FileStatus> status(const std::string& path) override;
  std::string follow_links(const std::string& path) override { return real_.follow_links(path); }
  bool is_writable(const std::string& directory) override {
    return !pretends_read_only && real_.is_writable(directory);
  }
  bool is_in_memory(const std::string& path) override { return real_.is_in_memory(path); }
  uint64_t free_bytes(const std::string& path) override {
    return pretended_free_bytes.value_or(real_.free_bytes(path));
  }
  void make_directories(const std::string& path) override { real_.make_directories(path); }
  void copy_attributes(const FileStatus& from, const std::string& to) override {
    real_.copy_attributes(from, to);
  }
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void sync_directory(const std::string& path) override;

 private:
  FileSystem& real_ = system_files();
  std::mutex mutex_;
};

}  // namespace kconv
