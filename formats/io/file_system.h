// The one seam to the filesystem. Tests replace it to make operations fail. Every failure is an
// Error that names the path.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quant/bytes.h"

namespace kconv {

// Streamed transfers bypass the page cache where offset and address are equal modulo this.
inline constexpr uint64_t kStreamAlignment = 4096;

struct FileStatus {
  uint64_t size_bytes = 0;
  uint64_t allocated_bytes = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;
  int64_t born_ns = 0;  // if the filesystem tells
  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t mount = 0;
  uint32_t permissions = 0;
  uint32_t names = 1;  // hard links
  bool is_regular = false;
  bool is_directory = false;
  bool is_consumed = false;  // only its remains are left: see formats/remains.h

  bool same_file(const FileStatus& other) const {
    return device == other.device && inode == other.inode;
  }
};

enum class Lock : uint8_t { kExclusive, kShared };

// An open file. Transfers are whole or fail, and several threads may make them at once.
class File {
 public:
  virtual ~File() = default;

  virtual FileStatus status() const = 0;
  virtual void read(uint64_t offset, MutableBytes into) const = 0;
  virtual void write(uint64_t offset, Bytes data) = 0;
  // A hint that the range is about to be read. Does not wait for it.
  virtual void prefetch(uint64_t /*offset*/, uint64_t /*size_bytes*/) const {}
  // For bulk data that will not be wanted again, and so should not displace the page cache.
  // Streamed writes do not overlap each other, and reach the file for certain only with sync().
  virtual void stream_in(uint64_t offset, MutableBytes into) const = 0;
  virtual void stream_out(uint64_t offset, Bytes data) = 0;
  // Sets the size of a new file, and claims its space where the filesystem can.
  virtual void reserve(uint64_t size_bytes) = 0;
  // Lengthens the file without claiming space, where the filesystem has holes.
  virtual void extend(uint64_t size_bytes) = 0;
  virtual void sync() = 0;
  // Takes a lock that lasts until the file is closed. False if someone else's is in the way.
  virtual bool try_lock(Lock kind) = 0;
  // The first place at or after `offset` that may not be in a hole.
  virtual uint64_t skip_hole(uint64_t offset) const { return offset; }
  // The whole file, read-only, valid until it is closed.
  virtual Bytes map() const = 0;
};

// An open folder, for looking at many entries quickly. Safe to share between threads.
class Directory {
 public:
  virtual ~Directory() = default;

  // In no particular order.
  virtual std::vector<std::string> names() const = 0;
  // Follows symbolic links. Empty if there is no such entry.
  virtual std::optional<FileStatus> status(const char* name) const = 0;
};

enum class Access : uint8_t {
  kRead,
  kUpdate,          // an existing file
  kCreate,          // a new file; an old one of that name is unlinked, never written through
  kUpdateOrCreate,  // for lock files
};

class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<File> open(const std::string& path, Access access) = 0;
  virtual std::unique_ptr<Directory> open_directory(const std::string& path) = 0;
  // Follows symbolic links. Empty if there is no such path.
  virtual std::optional<FileStatus> status(const std::string& path) = 0;
  // Where one symbolic link leads, whether or not anything is there. Empty for any other path.
  virtual std::optional<std::string> read_link(const std::string& path) = 0;
  // The same through every link, or the path itself.
  std::string follow_links(const std::string& path);
  virtual bool is_writable(const std::string& directory) = 0;
  virtual bool is_in_memory(const std::string& path) = 0;
  // Of files that no directory lists any more, but that may still be opened. See ConsumableFiles.
  virtual std::vector<std::string> consumed_names() { return {}; }
  virtual uint64_t free_bytes(const std::string& path) = 0;
  virtual void make_directories(const std::string& path) = 0;
  // Sets the permissions and the time of modification, where the filesystem keeps them.
  virtual void copy_attributes(const FileStatus& from, const std::string& to) = 0;
  virtual void rename(const std::string& from, const std::string& to) = 0;
  // Does nothing if there is no such file.
  virtual void remove(const std::string& path) = 0;
  virtual void sync_directory(const std::string& path) = 0;
};

FileSystem& system_files();

std::string read_whole(const File& file);
std::string read_whole(FileSystem& files, const std::string& path);
bool file_starts_with(const File& file, std::string_view magic);

bool is_folder(FileSystem& files, const std::string& path);
std::vector<std::string> sorted_names(FileSystem& files, const std::string& folder);

// The longest leading part of `path` that exists.
std::string nearest_existing(FileSystem& files, std::string path);

// Refuses a file whose folder is not writable, or is missing and cannot be made.
void check_creatable(FileSystem& files, const std::string& path);

// Writes a small file so that it appears whole or not at all.
void write_whole(FileSystem& files, const std::string& path, std::span<const Bytes> parts);

}  // namespace kconv
