#pragma once

#include "formats/io/file_system.h"

namespace kconv {

// Another filesystem, for a subclass to change some operations of. That one must outlive it.
class ForwardingFiles : public FileSystem {
 public:
  explicit ForwardingFiles(FileSystem& real) : real_(real) {}

  std::unique_ptr<File> open(const std::string& path, Access access) override {
    return real_.open(path, access);
  }
  std::unique_ptr<Directory> open_directory(const std::string& path) override {
    return real_.open_directory(path);
  }
  std::optional<FileStatus> status(const std::string& path) override { return real_.status(path); }
  std::optional<std::string> read_link(const std::string& path) override {
    return real_.read_link(path);
  }
  bool is_writable(const std::string& directory) override { return real_.is_writable(directory); }
  bool is_in_memory(const std::string& path) override { return real_.is_in_memory(path); }
  uint64_t free_bytes(const std::string& path) override { return real_.free_bytes(path); }
  void make_directories(const std::string& path) override { real_.make_directories(path); }
  void copy_attributes(const FileStatus& from, const std::string& to) override {
    real_.copy_attributes(from, to);
  }
  void rename(const std::string& from, const std::string& to) override { real_.rename(from, to); }
  void remove(const std::string& path) override { real_.remove(path); }
  void sync_directory(const std::string& path) override { real_.sync_directory(path); }

 protected:
  FileSystem& real() const { return real_; }

 private:
  FileSystem& real_;
};

}  // namespace kconv
