#pragma once

#include <map>
#include <mutex>
#include <random>

#include "formats/io/file_system.h"

namespace kconv {

// A filesystem in memory that promises no more than POSIX does. A write lasts once its file is
// synced, and a name once its folder is. Paths are absolute and plain, and there are no links.
class FaultyFiles final : public FileSystem {
 public:
  enum class Fault : uint8_t {
    kNone,
    kError,     // one read fails, one write is cut short, or one sync loses its data
    kFullDisk,  // every write from then on is cut short
    kKill,      // nothing happens from then on
    kBadWrite,  // one streamed write stores a wrong byte, and says nothing
  };

  explicit FaultyFiles(uint32_t seed);
  ~FaultyFiles() override;

  // It strikes after so many more operations. Also ends any earlier one.
  void arm(Fault fault, uint64_t operations);
  uint64_t operation_count() const { return count_; }
  // Each change that is not synced is kept, dropped or torn, at random. No file may be open.
  void lose_power();
  // Every file below a folder, by relative path.
  std::map<std::string, std::string> contents(const std::string& folder) const;
  // Adds a file, or replaces its bytes, for good.
  void put(const std::string& path, std::string bytes);

  std::unique_ptr<File> open(const std::string& path, Access access) override;
  std::unique_ptr<Directory> open_directory(const std::string& path) override;
  std::optional<FileStatus> status(const std::string& path) override;
  std::optional<std::string> read_link(const std::string& /*path*/) override { return {}; }
  bool is_writable(const std::string& directory) override { return status(directory).has_value(); }
  bool is_in_memory(const std::string& /*path*/) override { return true; }
  uint64_t free_bytes(const std::string& /*path*/) override { return UINT64_MAX; }
  void make_directories(const std::string& path) override;
  void copy_attributes(const FileStatus& /*from*/, const std::string& /*to*/) override {}
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void sync_directory(const std::string& path) override;

 private:
  struct Node;
  class OpenFile;
  class OpenFolder;
  using Names = std::map<std::string, std::shared_ptr<Node>>;
  enum class Effect : uint8_t { kReads, kGrows, kOther };

  // Without `from` it creates a name, and without `to` it removes one.
  struct NameChange {
    std::string from;
    std::string to;
    std::shared_ptr<Node> node;

    void apply(Names& names) const;
  };

  // Counts an operation, and says whether it is to fail. Throws if the process is dead.
  bool strikes(Effect effect);
  void change_name(NameChange change, Effect effect);
  std::shared_ptr<Node> new_node(bool is_folder);

  mutable std::recursive_mutex mutex_;
  std::mt19937 random_;
  Fault fault_ = Fault::kNone;
  uint64_t count_ = 0;
  uint64_t fault_count_ = 0;
  int64_t clock_ = 0;
  Names names_;
  Names synced_names_;
  std::vector<NameChange> unsynced_names_;
};

}  // namespace kconv
