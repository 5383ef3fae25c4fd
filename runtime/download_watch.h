#pragma once

#include <atomic>
#include <future>

#include "convert/lanes.h"
#include "formats/download_gaps.h"
#include "quant/error.h"
#include "runtime/loaded_model.h"

namespace kconv {

// Checks models' weights against the hashes that they were downloaded with, on a thread of its own.
// Files that have no such record are passed over.
class DownloadWatch {
 public:
  using Alarm = std::function<void(const Error&)>;

  // The models must outlive it. `alarm` may be empty, and is called on that thread. Fails if
  // a download or its update is unfinished.
  DownloadWatch(FileSystem& files, std::span<const LoadedModel* const> models, Alarm alarm = {});
  DownloadWatch(const DownloadWatch&) = delete;
  DownloadWatch& operator=(const DownloadWatch&) = delete;
  // Gives up on what is left.
  ~DownloadWatch();

  // For a config or a tokenizer that fails its hash or was deleted, which may be on purpose, and
  // for shards that may be of two revisions.
  const std::vector<std::string>& warnings() const { return warnings_; }
  uint64_t total_bytes() const { return total_bytes_; }
  bool is_done() const;
  // Throws if a shard has been found damaged by now. That is an input error.
  void check() const;
  // The same, once all have been read.
  void wait(const Supervision& supervision) const;

 private:
  struct Shard {
    std::string path;
    const InputFile* input;  // null for an expert, which is opened only to be hashed
    Downloads::Record record;
  };

  void add_experts(const ExpertCache& experts);
  void hash_shards();

  FileSystem& files_;
  Downloads downloads_;
  std::vector<Shard> shards_;
  std::vector<std::string> warnings_;
  uint64_t total_bytes_ = 0;
  std::atomic<uint64_t> hashed_bytes_ = 0;
  std::atomic<bool> is_closing_ = false;
  std::shared_future<void> hashing_;  // not valid if there are no shards
};

}  // namespace kconv
