#pragma once

#include <atomic>
#include <future>

#include "convert/executor/source_manifest.h"
#include "convert/lanes.h"
#include "formats/download_gaps.h"
#include "quant/error.h"
#include "runtime/loaded_model.h"

namespace kconv {

// Checks models' weights against the hashes that they were downloaded with, or else against the
// manifest that kconv wrote with them, on a thread of its own. Files with neither are passed over.
class ChecksumWatch {
 public:
  using Alarm = std::function<void(const Error&)>;

  // The models must outlive it. `alarm` may be empty, and is called on that thread. Fails if
  // a download or its update is unfinished.
  ChecksumWatch(FileSystem& files, std::span<const LoadedModel* const> models, Alarm alarm = {});
  ChecksumWatch(const ChecksumWatch&) = delete;
  ChecksumWatch& operator=(const ChecksumWatch&) = delete;
  // Gives up on what is left.
  ~ChecksumWatch();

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

  // The pieces of weights that one manifest lists.
  struct Written {
    PlanSource source;
    std::string manifest;
    std::vector<std::pair<Extent, Hash>> pieces;
  };

  // Returns the model's other files.
  std::vector<const InputFile*> add_downloads(const LoadedModel& model);
  void add_experts(ExpertCache& experts, const std::string& spine_path);
  void add_written(const LoadedModel& model, std::span<const InputFile* const> inputs);
  void add_pieces(const PlanSource& source, SourceManifest manifest);
  void add_warnings(const std::vector<std::string>& warnings);
  void advance(uint64_t size_bytes);
  void hash_shards(const StreamBuffer& buffer);
  void hash_pieces(const StreamBuffer& buffer);

  FileSystem& files_;
  Downloads downloads_;
  std::vector<Shard> shards_;
  std::vector<Written> written_;
  std::vector<std::string> warnings_;
  uint64_t total_bytes_ = 0;
  std::atomic<uint64_t> hashed_bytes_ = 0;
  std::atomic<bool> is_closing_ = false;
  std::shared_future<void> hashing_;  // not valid if there is nothing to check
};

}  // namespace kconv
