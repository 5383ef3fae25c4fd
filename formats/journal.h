// The record of an unfinished job. The format is in docs/manifest.md.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/manifest.h"

namespace kconv {

std::string journal_path_for(const std::string& manifest_path);

// One of several processes that fill a plan's files between them.
struct Part {
  uint32_t number;  // from 1
  uint32_t count;

  auto operator<=>(const Part&) const = default;
};

std::string journal_path_for(const std::string& manifest_path, const Part& part);
// Those that have a journal, in order.
std::vector<Part> journalled_parts(FileSystem& files, const std::string& manifest_path);

struct JournalHead {
  std::string stage;
  Hash plan;
  bool may_replace = false;  // the job was started with --force
  bool is_in_place = false;  // its new files stand among old ones until it ends
  std::vector<SourceStamp> sources;
  std::vector<std::string> files;  // every file that the job has written or may write
  std::vector<std::pair<std::string, std::string>> options;
  std::string artifact;  // relative to the journal's folder; empty if it is not recorded
  bool follows_replacement = false;  // as in the manifest
  uint64_t inode = 0;  // of the journal as it was written, which tells a copy; only ever read
};

// Whether a job that this manifest is to record has begun and not ended.
bool is_unfinished(FileSystem& files, const std::string& manifest_path);

// Whether there is that manifest, or a journal for it.
bool has_record(FileSystem& files, const std::string& manifest_path);

// Splits may have been asked for with or without ".gguf". This gives the name under which they were
// last written, going by the records beside them.
std::string artifact_of_splits(FileSystem& files, const std::string& prefix);

// The name that a GGUF was written under, from its own or any split's.
std::string artifact_of_gguf(FileSystem& files, const std::string& path);

// Of that job's journal. Empty if there is none.
std::optional<JournalHead> unfinished_head(FileSystem& files, const std::string& manifest_path);

// Of the last job that this manifest was to record, from its journal, a part's, or the manifest
// itself. Empty if there is none that can be read.
std::optional<JournalHead> latest_head(FileSystem& files, const std::string& manifest_path);

// What follows the head.
struct JournalEvents {
  // With no digest, the piece is to be made again.
  std::function<void(uint64_t piece, const std::optional<PieceDigest>&)> piece;
  std::function<void(uint64_t file, uint64_t modified_ns)> published;
  std::function<void(const SourceRange&)> zeros;
  std::function<void(uint32_t source)> checked;
};

// A job's journal, locked for as long as this object lives. Pieces and files are numbered as in the
// plan. Not thread-safe.
class Journal {
 public:
  // Fails if another process's lock is in the way. Only with an exclusive one may it be written.
  Journal(FileSystem& files, std::string path, std::optional<Lock> lock);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  // Removes the file if it was only ever a lock.
  ~Journal();

  const std::string& path() const { return path_; }
  // Of what an earlier run left, if anything.
  std::optional<JournalHead> head() const;
  // Callbacks may be null.
  void replay(const JournalEvents& events) const;

  // Starts a new journal, which takes the old one's place on the first commit().
  void restart(const JournalHead& head);
  void add_piece(uint64_t piece, const PieceDigest& digest);
  void take_back_piece(uint64_t piece);
  void add_zeros(const SourceRange& range) { write_zero_range(*log_, range); }
  void add_checked(uint32_t source) { log_->add("checked", uint64_t{source}); }
  void add_published(uint64_t file, uint64_t modified_ns);
  // Makes the records so far durable.
  void commit();
  void remove();

 private:
  bool take_lock(Lock kind);

  FileSystem& files_;
  std::string path_;
  bool is_locked_;
  std::unique_ptr<File> file_;
  std::unique_ptr<File> replacement_;
  std::unique_ptr<RecordWriter> log_;
};

}  // namespace kconv
