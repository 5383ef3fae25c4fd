// The pieces of an earlier GGUF that a plan would make again just as they are.
#pragma once

#include "convert/plan.h"
#include "convert/source_findings.h"

namespace kconv {

// Safe to share between threads.
class Reuse {
 public:
  struct OldPiece {
    Extent data;
    PieceDigest digest;
    bool has_same_source;  // going by the files' times; otherwise its bytes have to say
  };

  // `path` is the GGUF, or any of its splits. It needs its manifest.
  Reuse(FileSystem& files, const Plan& plan, const std::string& path);

  // Null unless the piece's type, transforms and importance are unchanged.
  const OldPiece* find(size_t piece) const {
    const std::optional<OldPiece>& old = pieces_[piece];
    return old ? &*old : nullptr;
  }
  // The files that are read, and so must not be written.
  const std::vector<std::string>& paths() const { return paths_; }
  // What the old job found in the sources that are unchanged.
  const SourceFindings& findings() const { return findings_; }

 private:
  InputFiles inputs_;  // null where a file is missing
  std::vector<std::string> paths_;
  std::vector<std::optional<OldPiece>> pieces_;
  SourceFindings findings_;
};

// Also keeps the plan from writing over the old files.
void add_reuse(FileSystem& files, const std::string& path, Plan& plan);

}  // namespace kconv
