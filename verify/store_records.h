// The manifests that answer for the parts of a store, and what they say together.
#pragma once

#include <deque>

#include "formats/io/path.h"
#include "verify/expert_contents.h"
#include "verify/store_parts.h"

namespace kconv {

struct Record {
  std::string path;
  ManifestHead head;
  std::string artifact;
  std::vector<const ManifestFile*> experts;  // by number; null where it lists none
  ExpertPieces pieces;                       // read when first wanted
  bool changes_store = false;  // it has some experts, with other bytes than the whole store had

  std::string root() const { return head.is_folder ? artifact : parent_path(artifact); }
};

class StoreRecords {
 public:
  // No part may have an unfinished job. All three must outlive this.
  StoreRecords(FileSystem& files, const StoreParts& parts, const VerifyOptions& options);

  const std::deque<Record>& all() const { return records_; }
  // Null if it has none.
  Record* of(const StorePart& part);
  // From the parts, or else from a manifest.
  std::optional<ExpertGeometry> geometry() const;
  // Call this before any of the others below.
  void number_experts(const ExpertGeometry& geometry);

  void report_mixtures(Verdict& verdict);
  // For an expert that no home has: where a manifest put it, or empty if none has got to it yet.
  std::string expected_path(size_t expert) const;
  // Whether a file in a home of `owner` may be left from before a replacement of some of them.
  bool may_be_old(size_t expert, const Record& owner) const;
  // From `owner` if that lists the expert, and otherwise from any. `owner` may be null.
  std::span<const ManifestPiece> pieces_of(size_t expert, Record* owner);

 private:
  void report_if_left_out(const StorePart& home, Verdict& verdict);

  FileSystem& files_;
  const StoreParts& parts_;
  const VerifyOptions& options_;
  std::deque<Record> records_;
  ExpertGeometry geometry_{};
};

}  // namespace kconv
