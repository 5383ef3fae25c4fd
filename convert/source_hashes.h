// The hashes that a source's files were downloaded with.
#pragma once

#include "convert/plan_source.h"
#include "formats/download_gaps.h"

namespace kconv {

// Files are numbered as in PlanSource::inputs(). The source must outlive this.
class SourceHashes {
 public:
  SourceHashes(FileSystem& files, const PlanSource& source);
  SourceHashes(const SourceHashes&) = delete;
  SourceHashes& operator=(const SourceHashes&) = delete;

  // Null if there is no record of that file.
  const PublishedFile* published(uint32_t input) const {
    const std::optional<Downloads::Record>& record = records_[input];
    return record ? record->published : nullptr;
  }
  bool is_empty() const;
  // The shell command that fetches the first of these, and any others of its download. All have
  // records.
  std::string command_for(std::span<const uint32_t> inputs) const;
  // "PATH: cause; remedy" for the same, which do not have their hashes.
  std::string complaint(std::span<const uint32_t> inputs) const;
  // Reads those that hold no weights, such as the config or a first split with only keys, and
  // returns the ones that differ.
  std::vector<uint32_t> edited_files() const;
  // For those, and for published settings or an adapter that have been deleted. Either may be on
  // purpose, which no hash can tell from damage.
  std::vector<std::string> edit_warnings() const;
  // "PATH: cause; remedy" if such files were never fetched, or an update stopped part of the way.
  const std::optional<std::string>& unfinished() const { return unfinished_; }
  // If an update that was stopped may have left shards of two revisions.
  std::optional<std::string> mixture_warning() const;

 private:
  std::vector<Downloads::Record> records_of(std::span<const uint32_t> inputs) const;

  const PlanSource& source_;
  Downloads downloads_;
  std::vector<std::optional<Downloads::Record>> records_;
  std::vector<std::string> absence_warnings_;
  std::optional<std::string> unfinished_;
};

}  // namespace kconv
