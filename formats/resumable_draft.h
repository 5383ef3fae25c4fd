// A GGUF whose tensors are rewritten many times, and which a later run can take up as it was at the
// last commit. It uses shadow paging: a tensor has a place in the draft and another in a progress
// file, and is only ever written to the one that the last commit does not refer to.
#pragma once

#include "formats/gguf_draft.h"
#include "formats/hash.h"

namespace kconv {

class ResumableDraft {
 public:
  enum class Start : uint8_t { kFresh, kResumed, kOverOtherWork };

  // Takes up a stopped run with the same `job`, keys and tensors, and otherwise starts anew.
  // `counters` is memory of the caller's that each commit saves, and that resuming fills.
  ResumableDraft(FileSystem& files, const std::string& path, const GgufMetadata& metadata,
                 std::span<const GgufTensor> tensors, const Hash& job,
                 std::vector<MutableBytes> counters);
  ResumableDraft(const ResumableDraft&) = delete;
  ResumableDraft& operator=(const ResumableDraft&) = delete;
  // Leaves its files only if they hold a commit, and it was neither published nor abandoned.
  ~ResumableDraft();

  Start start() const { return start_; }
  // Of a whole tensor, by its place in the list. One that was never written is zeros.
  void read(size_t tensor, MutableBytes into) const;
  void write(size_t tensor, Bytes data);

  // Scratch data is committed with the tensors, but is no part of the result. It is replaced as a
  // whole, by appending `size_bytes` in all.
  void replace_scratch(uint64_t size_bytes);
  void append_scratch(Bytes data);
  void read_scratch(uint64_t offset_bytes, MutableBytes into) const;

  // Makes all that was written durable at once.
  void commit();
  bool has_commit() const { return head_.sequence != 0; }
  void publish();
  void abandon() { is_abandoned_ = true; }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a Copy is stored as it is, and must have no padding
  enum class Place : uint64_t { kNowhere, kDraft, kShadow };
  struct Copy {
    Place place = Place::kNowhere;
    Hash contents;
  };
  // A record is this, the copies, the counters, and a hash of them all.
  struct Head {
    Hash job;
    uint64_t sequence = 0;
    uint64_t scratch_offset_bytes = 0;  // in the scratch area
    uint64_t scratch_bytes = 0;
    Hash scratch_contents;
  };

  std::vector<MutableBytes> record_fields();
  bool resume();
  bool is_intact() const;
  uint64_t scratch_start() const { return shadows_.back() + head_.scratch_offset_bytes; }
  uint64_t size_of(size_t tensor) const { return shadows_[tensor + 1] - shadows_[tensor]; }

  FileSystem& files_;
  std::string progress_path_;
  GgufDraft draft_;
  std::unique_ptr<File> progress_;  // two records, the shadows, and the scratch area
  std::vector<MutableBytes> counters_;
  uint64_t record_bytes_ = 0;
  std::vector<uint64_t> shadows_;  // where each starts, and then the end of the last
  Head head_, committed_head_;
  std::vector<Copy> copies_, committed_copies_;
  Hasher scratch_hasher_;
  Start start_ = Start::kFresh;
  bool is_abandoned_ = false;
};

// Removes a progress file whose draft is gone, as when a run was killed just as it published.
void remove_stale_progress(FileSystem& files, const std::string& path);

}  // namespace kconv
