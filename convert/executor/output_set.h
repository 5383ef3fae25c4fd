#pragma once

#include <map>
#include <mutex>
#include <set>

#include "convert/executor/parts.h"

namespace kconv {

// Reaching this many forces a commit. Each takes two descriptors, and the usual limit is 1024.
inline constexpr size_t kMostOpenFiles = 128;

// A job's files from temporary to final name. It keeps the order that makes a crash harmless: sync
// the data, record it, rename, sync the folder, record that.
class OutputSet {
 public:
  // Starts a new journal from `state`. All three must outlive the set.
  OutputSet(const JobContext& job, JobState& state, JobJournals& journals);

  // Writes consecutive pieces of one file. This and commit() may be called from any thread.
  void write(uint32_t file, uint32_t first_piece, Bytes data, std::span<const PieceDigest> digests);
  // Makes what was written durable, and publishes the files that are whole and need not wait.
  void commit();
  // Where to note zeros in the source, before the pieces that were made of them are written.
  ZeroRanges& zeros() { return zeros_; }
  std::vector<SourceRange> committed_zeros();
  // Records that these committed pieces have to be made again, by the next run.
  void take_back(std::span<const uint32_t> pieces);
  // Once every piece is committed, publishes the rest, with the entry file last.
  void finish();

 private:
  struct Written {
    uint32_t file;
    uint32_t piece;
    PieceDigest digest;
  };

  void clear_temporaries() const;
  void restart_journal();
  void recall_files();
  std::shared_ptr<File> open(uint32_t file);
  void check_source_unchanged(std::span<const Written> written) const;
  void record_findings();
  void publish_whole_files();
  void withdraw_old_artifact();
  void publish(const std::vector<uint32_t>& files);

  const JobContext& job_;
  JobState& state_;
  Journal& journal_;

  std::mutex commit_mutex_;  // guards the journal and the digests; taken before the other
  bool has_failed_ = false;
  bool has_withdrawn_ = false;
  // Whole files, with the inputs that must pass their download's hashes before they get their
  // names.
  std::map<uint32_t, std::vector<uint32_t>> unpublished_;
  std::mutex mutex_;
  std::map<uint32_t, std::shared_ptr<File>> open_files_;
  std::vector<Written> uncommitted_;
  std::set<std::string> unsynced_folders_;  // with new temporaries
  ZeroRanges zeros_;
};

}  // namespace kconv
