// The real filesystem.
#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <mutex>
#include <shared_mutex>
#include <system_error>

#include "formats/io/edge_blocks.h"
#include "formats/io/file_system.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::string_view remedy_for(int error) {
  switch (error) {
    case ENOSPC:
    case EDQUOT:
      return "free some space and run the same command to resume";
    case EFBIG:
      return "raise the file size limit (ulimit -f), or ask for smaller files";
    case EACCES:
    case EPERM:
    case EROFS:
      return "check the permissions, or choose another place";
    case EMFILE:
      return "raise the limit on open files (ulimit -n)";
    case ENOENT:
    case ENOTDIR:
    case EISDIR:
    case ENAMETOOLONG:
    case ELOOP:
      return "check the path";
    default:
      return "check the disk, then run the same command again";
  }
}

[[noreturn]] void fail_system(const std::string& path, std::string_view action, int error = errno) {
  fail_resource("{}: cannot {}: {}; {}", path, action, std::generic_category().message(error),
                remedy_for(error));
}

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const std::string& path, int flags)
      : fd_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (fd_ < 0) fail_system(path, (flags & O_CREAT) != 0 ? "create" : "open");
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  // Opens the same file as `other` again. Stays closed if that fails.
  void reopen(const Descriptor& other, int flags) {
    fd_ = ::open(fmt::format("/proc/self/fd/{}", other.fd_).c_str(), flags | O_CLOEXEC);
  }
  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// An exception that leaves std::call_once makes glibc load a library, and abort if memory is short.
class Once {
 public:
  template <class Action>
  void run(Action action) {
    if (is_done_) return;
    const std::scoped_lock lock(mutex_);
    if (is_done_) return;
    action();
    is_done_ = true;
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_done_ = false;
};

// Empty, with errno set, on failure.
std::optional<FileStatus> status_at(int directory, const char* name, int flags = 0) {
  struct statx found;
  if (::statx(directory, name, flags, STATX_BASIC_STATS | STATX_BTIME | STATX_MNT_ID, &found) !=
      0) {
    return std::nullopt;
  }
  const auto nanoseconds = [](statx_timestamp time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  const uint64_t device = makedev(found.stx_dev_major, found.stx_dev_minor);
  return FileStatus{
      .size_bytes = found.stx_size,
      .allocated_bytes = found.stx_blocks * 512,
      .modified_ns = nanoseconds(found.stx_mtime),
      .changed_ns = nanoseconds(found.stx_ctime),
      .born_ns = (found.stx_mask & STATX_BTIME) != 0 ? nanoseconds(found.stx_btime) : 0,
      .device = device,
      .inode = found.stx_ino,
      .mount = (found.stx_mask & STATX_MNT_ID) != 0 ? found.stx_mnt_id : device,
      .permissions = found.stx_mode & 0777U,
      .names = found.stx_nlink,
      .is_regular = S_ISREG(found.stx_mode),
      .is_directory = S_ISDIR(found.stx_mode)};
}

bool means_absent(int error) { return error == ENOENT || error == ENOTDIR; }

bool is_memory_backed(const Descriptor& file) {
  struct statfs system;
  return ::fstatfs(file.get(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

// Populating first turns a lack of space, or a range past the end, into false and not SIGBUS.
bool copy_through_mapping(const Descriptor& file, uint64_t offset, Bytes data) {
  const uint64_t skipped = offset % ::sysconf(_SC_PAGESIZE);
  const size_t size = skipped + data.size();
  void* address = ::mmap(nullptr, size, PROT_WRITE, MAP_SHARED, file.get(),
                         static_cast<off_t>(offset - skipped));
  if (address == MAP_FAILED) return false;
  const bool is_populated = ::madvise(address, size, MADV_POPULATE_WRITE) == 0;
  if (is_populated) std::memcpy(static_cast<uint8_t*>(address) + skipped, data.data(), data.size());
  ::munmap(address, size);
  return is_populated;
}

class LinuxFile final : public File {
 public:
  // O_NONBLOCK only keeps a named pipe from hanging the open.
  LinuxFile(std::string path, int flags)
      : path_(std::move(path)),
        mode_(flags & O_ACCMODE),
        cached_(path_, flags | O_NONBLOCK),
        is_in_memory_(is_memory_backed(cached_)) {}
  ~LinuxFile() override {
    if (!mapping_.empty()) ::munmap(mapping_.data(), mapping_.size());
  }

  FileStatus status() const override {
    const std::optional<FileStatus> found = status_at(cached_.get(), "", AT_EMPTY_PATH);
    if (!found) fail_system(path_, "examine");
    return *found;
  }

  void read(uint64_t offset, MutableBytes into) const override {
    transfer(cached_.get(), offset, into, ::pread, "read");
  }
  void write(uint64_t offset, Bytes data) override {
    transfer(cached_.get(), offset, data, ::pwrite, "write");
  }

  // The kernel cuts each request down to the device's read-ahead, which may be as small as this.
  void prefetch(uint64_t offset, uint64_t size_bytes) const override {
    constexpr uint64_t kStepBytes = 128 * kKiB;
    for (uint64_t done = 0; done < size_bytes; done += kStepBytes) {
      ::posix_fadvise(cached_.get(), static_cast<off_t>(offset + done),
                      static_cast<off_t>(std::min(kStepBytes, size_bytes - done)),
                      POSIX_FADV_WILLNEED);
    }
  }

  void stream_in(uint64_t offset, MutableBytes into) const override {
    if (!is_in_memory_ && stream(offset, into, ::pread, "read",
                                 [&](uint64_t at, MutableBytes edge) { read(at, edge); })) {
      return;
    }
    read(offset, into);
    ::posix_fadvise(cached_.get(), static_cast<off_t>(offset), static_cast<off_t>(into.size()),
                    POSIX_FADV_DONTNEED);
  }

  void stream_out(uint64_t offset, Bytes data) override {
    if (is_in_memory_) {
      write_to_memory(offset, data);
    } else if (!stream(offset, data, ::pwrite, "write",
                       [&](uint64_t at, Bytes edge) { write_edge(at, edge); })) {
      write(offset, data);
      drop_after_sync_ = true;
    }
  }

  void reserve(uint64_t size_bytes) override {
    const auto size = static_cast<off_t>(size_bytes);
    if (size == 0) return;
    // In memory, claiming the pages is most of the cost of writing them, and one core would do it
    // all.
    int result = is_in_memory_ ? ::ftruncate(cached_.get(), size)
                               : TEMP_FAILURE_RETRY(::fallocate(cached_.get(), 0, 0, size));
    if (result != 0 && errno == EOPNOTSUPP) result = ::ftruncate(cached_.get(), size);
    if (result != 0) fail_system(path_, fmt::format("reserve {} bytes", size_bytes));
  }

  void extend(uint64_t size_bytes) override {
    if (::ftruncate(cached_.get(), static_cast<off_t>(size_bytes)) == 0) return;
    fail_system(path_, fmt::format("grow to {} bytes", size_bytes));
  }

  void sync() override {
    {
      const std::unique_lock no_edge_under_way(edge_writes_);
      for (const auto& [offset, edge] : edges_.take_rest()) write(offset, bytes_of(edge));
    }
    if (has_lost_edge_) fail_system(path_, "sync", EIO);
    if (::fdatasync(cached_.get()) != 0) fail_system(path_, "sync");
    if (drop_after_sync_.exchange(false)) ::posix_fadvise(cached_.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  // A filesystem without locks is no reason to refuse the job.
  bool try_lock(Lock kind) override {
    return ::flock(cached_.get(), (kind == Lock::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0 ||
           errno != EWOULDBLOCK;
  }

  uint64_t skip_hole(uint64_t offset) const override {
    const off_t found = ::lseek(cached_.get(), static_cast<off_t>(offset), SEEK_DATA);
    if (found >= 0) return found;
    return errno == ENXIO ? std::max(offset, status().size_bytes) : offset;
  }

  Bytes map() const override {
    map_once_.run([this] {
      const uint64_t size = status().size_bytes;
      if (size == 0) return;
      void* address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, cached_.get(), 0);
      if (address == MAP_FAILED) fail_system(path_, "map");
      mapping_ = {static_cast<uint8_t*>(address), size};
    });
    return mapping_;
  }

 private:
  // tmpfs admits one write() to a file at a time, and the others spin. A mapping costs half as much
  // again but takes no turn, so it serves whoever finds the file busy.
  void write_to_memory(uint64_t offset, Bytes data) {
    for (uint64_t done = 0; done < data.size(); done += kMiB) {
      const Bytes part = data.subspan(done, std::min(kMiB, data.size() - done));
      const std::unique_lock turn(write_turn_, std::try_to_lock);
      if (turn || !copy_through_mapping(cached_, offset + done, part)) write(offset + done, part);
    }
  }

  // False if the filesystem turns out to refuse direct transfers.
  template <class Span, class Call>
  bool transfer(int fd, uint64_t offset, Span data, Call call, std::string_view action) const {
    while (!data.empty()) {
      const ssize_t done = call(fd, data.data(), data.size(), static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0 && errno == EINVAL && fd != cached_.get()) return false;
      if (done < 0) fail_system(path_, action);
      if (done == 0) {
        fail_input(
            "{}: ends at byte {}, sooner than when it was opened; run the command again "
            "once nothing else is writing to it",
            path_, offset);
      }
      offset += done;
      data = data.subspan(done);
    }
    return true;
  }

  // Moves whole aligned blocks directly, and hands the ragged ends to `move_edge`. False if that
  // cannot be done, and everything has to go through the cache.
  template <class Span, class Call, class MoveEdge>
  bool stream(uint64_t offset, Span data, Call call, std::string_view action,
              MoveEdge move_edge) const {
    direct_once_.run([this] { direct_.reopen(cached_, mode_ | O_DIRECT); });
    const uint64_t head = std::min(round_up(offset, kStreamAlignment) - offset, data.size());
    const uint64_t body = round_down(data.size() - head, kStreamAlignment);
    const bool aligned =
        (reinterpret_cast<uintptr_t>(data.data()) - offset) % kStreamAlignment == 0;
    if (direct_.get() < 0 || !aligned ||
        !transfer(direct_.get(), offset + head, data.subspan(head, body), call, action)) {
      return false;
    }
    if (head != 0) move_edge(offset, data.first(head));
    if (head + body != data.size()) move_edge(offset + head + body, data.subspan(head + body));
    return true;
  }

  void write_edge(uint64_t offset, Bytes edge) {
    const std::shared_lock under_way(edge_writes_);
    const std::optional<std::string> whole = edges_.add(offset, edge);
    if (!whole) return;
    alignas(kStreamAlignment) std::array<uint8_t, kStreamAlignment> block;
    std::memcpy(block.data(), whole->data(), block.size());
    const uint64_t start = round_down(offset, kStreamAlignment);
    try {
      if (!transfer(direct_.get(), start, Bytes(block), ::pwrite, "write")) write(start, block);
    } catch (...) {
      has_lost_edge_ = true;  // the rest of the block is from writes that seemed to succeed
      throw;
    }
  }

  std::string path_;
  int mode_;
  Descriptor cached_;
  bool is_in_memory_;
  std::mutex write_turn_;
  EdgeBlocks edges_;
  std::shared_mutex edge_writes_;
  std::atomic<bool> has_lost_edge_ = false;
  std::atomic<bool> drop_after_sync_ = false;
  mutable Descriptor direct_;
  mutable Once direct_once_;
  mutable MutableBytes mapping_;
  mutable Once map_once_;
};

class LinuxDirectory final : public Directory {
 public:
  explicit LinuxDirectory(std::string path)
      : path_(std::move(path)), descriptor_(path_, O_RDONLY | O_DIRECTORY) {}

  std::vector<std::string> names() const override {
    const Descriptor own(path_, O_RDONLY | O_DIRECTORY);
    std::vector<std::string> found;
    std::vector<char> buffer(256 * kKiB);
    while (const ssize_t size = ::getdents64(own.get(), buffer.data(), buffer.size())) {
      if (size < 0) fail_system(path_, "list");
      for (ssize_t at = 0; at < size;) {
        const std::string_view name = &buffer[at + offsetof(dirent64, d_name)];
        if (name != "." && name != "..") found.emplace_back(name);
        at += load<uint16_t>(&buffer[at + offsetof(dirent64, d_reclen)]);
      }
    }
    return found;
  }

  std::optional<FileStatus> status(const char* name) const override {
    const std::optional<FileStatus> found = status_at(descriptor_.get(), name);
    if (const int error = errno; !found && !means_absent(error)) {
      fail_system(join_path(path_, name), "examine", error);
    }
    return found;
  }

 private:
  std::string path_;
  Descriptor descriptor_;
};

class LinuxFiles final : public FileSystem {
 public:
  std::unique_ptr<File> open(const std::string& path, Access access) override {
    int flags = access == Access::kRead ? O_RDONLY : O_RDWR;
    if (access == Access::kUpdateOrCreate) flags |= O_CREAT;
    if (access == Access::kCreate) {
      remove(path);
      flags |= O_CREAT | O_EXCL;
    }
    auto file = std::make_unique<LinuxFile>(path, flags);
    if (!file->status().is_regular) fail_input("{}: is not an ordinary file; check the path", path);
    return file;
  }

  std::unique_ptr<Directory> open_directory(const std::string& path) override {
    return std::make_unique<LinuxDirectory>(path);
  }

  std::optional<FileStatus> status(const std::string& path) override {
    const std::optional<FileStatus> found = status_at(AT_FDCWD, path.c_str());
    if (!found && !means_absent(errno)) fail_system(path, "examine");
    return found;
  }

  std::optional<std::string> read_link(const std::string& path) override {
    std::array<char, PATH_MAX> target;
    const ssize_t size = ::readlink(path.c_str(), target.data(), target.size());
    if (size < 0) return std::nullopt;
    return named_path(join_path(parent_path(path), {target.data(), static_cast<size_t>(size)}));
  }

  bool is_writable(const std::string& directory) override {
    return ::access(directory.c_str(), W_OK | X_OK) == 0;
  }

  bool is_in_memory(const std::string& path) override { return is_memory_backed({path, O_PATH}); }

  uint64_t free_bytes(const std::string& path) override {
    struct statvfs space;
    if (::statvfs(path.c_str(), &space) != 0) fail_system(path, "measure free space");
    // Some network and in-memory filesystems report no size at all.
    return space.f_blocks == 0 ? UINT64_MAX : space.f_bavail * space.f_frsize;
  }

  void make_directories(const std::string& path) override {
    if (status(path)) return;
    make_directories(parent_path(path));
    if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) fail_system(path, "create the folder");
    sync_directory(parent_path(path));
  }

  void copy_attributes(const FileStatus& from, const std::string& to) override {
    constexpr int64_t kPerSecond = 1'000'000'000;
    const std::array<timespec, 2> times{
        {{0, UTIME_OMIT}, {from.modified_ns / kPerSecond, from.modified_ns % kPerSecond}}};
    ::utimensat(AT_FDCWD, to.c_str(), times.data(), 0);
    ::chmod(to.c_str(), from.permissions);
  }

  void rename(const std::string& from, const std::string& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_system(to, "move into place");
  }

  void remove(const std::string& path) override {
    if (::unlink(path.c_str()) != 0 && !means_absent(errno)) fail_system(path, "remove");
  }

  void sync_directory(const std::string& path) override {
    // A folder that may be written but not read cannot be opened to sync it.
    if (::access(path.c_str(), R_OK) != 0 && errno == EACCES) return;
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
    if (::fsync(directory.get()) != 0 && errno != EINVAL) fail_system(path, "sync");
  }
};

}  // namespace

FileSystem& system_files() {
  static LinuxFiles files;
  return files;
}

}  // namespace kconv
