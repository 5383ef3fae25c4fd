// What is kept of the shards that a job deletes: their headers, and the few values that planning
// looked at. With those the same plan can be made again. See docs/manifest.md.
#pragma once

#include <map>

#include "formats/hash.h"
#include "formats/io/forwarding_files.h"
#include "formats/io/input_file.h"
#include "formats/manifest.h"

namespace kconv {

// Beside the artifact if that can be, so that every job on it finds them, or else where the
// manifest of a moved one says. `manifest` may be empty.
std::string remains_folder_for(FileSystem& files, const std::string& artifact,
                               const std::string& manifest);

// It left no version in its records.
inline constexpr std::string_view kFirstVersion = "0.1.0";

struct ConsumerRecord {
  Hash plan;
  std::string artifact;  // absolute
  std::string version;   // of the kconv that began the job
};

// What a shard has been deleted for, if any has.
std::optional<ConsumerRecord> read_consumer(FileSystem& files, const std::string& remains_folder);
// Call this before the first shard is deleted.
void write_consumer(FileSystem& files, const std::string& remains_folder,
                    const ConsumerRecord& consumer);
// For when none was deleted after all.
void remove_consumer(FileSystem& files, const std::string& remains_folder);
// Of every shard that has been, or was about to be, deleted.
std::vector<SourceStamp> saved_stamps(FileSystem& files, const std::string& remains_folder);

// The filesystem to open a model through. It notes what is read of each file, other than in bulk,
// and serves a file that is gone from its remains. It must outlive the files that it opens.
class ConsumableFiles final : public ForwardingFiles {
 public:
  ConsumableFiles(FileSystem& real, std::string remains_folder);

  std::unique_ptr<File> open(const std::string& path, Access access) override;
  std::optional<FileStatus> status(const std::string& path) override;
  std::vector<std::string> consumed_names() override;

  const std::string& folder() const { return folder_; }

  // The rest take files that were opened here. This one asks whether the remains on disk are of the
  // shard as it is now, and have all that was read of it.
  bool has_remains(const InputFile& shard) const;
  void save_remains(const InputFile& shard, uint64_t header_bytes);
  // Closes the real file, which would otherwise keep its space. No read may be under way.
  void release(const InputFile& shard);

 private:
  class Shard;
  class Remains;

  // Null if a file at that path has none.
  std::unique_ptr<Remains> find_remains(const std::string& path) const;

  std::string folder_;
  bool has_consumed_;
};

}  // namespace kconv
