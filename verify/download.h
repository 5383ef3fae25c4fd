#pragma once

#include <set>

#include "convert/source_hashes.h"
#include "formats/model_location.h"
#include "verify/verify.h"

namespace kconv {

// Compares a model's files with the hashes that the hub's client left. Empty if it left none.
std::optional<Verdict> check_download(FileSystem& files, const ModelLocation& location,
                                      const VerifyOptions& options);

// Compares a source's files of weights with their download's hashes, or else with its manifest,
// each at most once, and adds those that fail to the verdict. They are numbered as inputs. What it
// is given must outlive it.
class SourceShards {
 public:
  SourceShards(FileSystem& files, PlanSource source, const VerifyOptions& options,
               Verdict& verdict);

  // A sample is meant to be quick, so without --checksums only a difference leads to hashing.
  bool are_checked_first() const { return options_.sample == 0 || options_.checksums; }
  void check(const std::set<uint32_t>& shards);
  void check_all();
  // Reads the shards that have no hash, for an artifact with no manifest to tell of their zeros.
  void warn_of_zeros();
  // The same search, among the tensors that these reads touch.
  std::vector<std::string> zeros_around(std::span<const Extent> reads) const;
  bool has_damage() const { return !damaged_.empty() || !changed_.empty(); }
  // Whether any of the extents is in a shard that has failed.
  bool has_damage_in(std::span<const Extent> reads) const;

 private:
  std::vector<std::string> find_zeros(const std::function<bool(const Extent&)>& is_wanted) const;
  void check_by_manifest(std::span<const InputFile* const> shards);

  FileSystem& files_;
  PlanSource source_;
  SourceHashes hashes_;
  const VerifyOptions& options_;
  Verdict& verdict_;
  std::set<uint32_t> checked_;
  std::vector<uint32_t> damaged_;  // by the download's hashes
  std::set<uint32_t> changed_;     // by the manifest
};

}  // namespace kconv
