#pragma once

#include <functional>
#include <mutex>

#include "formats/io/forwarding_files.h"

namespace kconv {

// The real filesystem, with a call before each operation that changes it. The call may throw.
class WatchedFiles final : public ForwardingFiles {
 public:
  WatchedFiles() : ForwardingFiles(system_files()) {}

  // `operation` is create, write, stream, reserve, extend, sync, rename, remove or sync_directory.
  // A rename gives the new path. Calls do not overlap.
  std::function<void(std::string_view operation, const std::string& path)> before;
  std::optional<uint64_t> pretended_free_bytes;
  bool pretends_read_only = false;
  bool pretends_no_holes = false;
  std::string pretended_mount_point;

  void notify(std::string_view operation, const std::string& path);

  std::unique_ptr<File> open(const std::string& path, Access access) override;
  std::optional<FileStatus> status(const std::string& path) override;
  bool is_writable(const std::string& directory) override {
    return !pretends_read_only && real().is_writable(directory);
  }
  uint64_t free_bytes(const std::string& path) override {
    return pretended_free_bytes.value_or(real().free_bytes(path));
  }
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void sync_directory(const std::string& path) override;

 private:
  std::mutex mutex_;
};

}  // namespace kconv
