// What a manifest says of the pieces of a plan that has been made again.
#pragma once

#include <map>

#include "convert/lanes.h"
#include "convert/plan.h"

namespace kconv {

class RecordedPieces {
 public:
  // How a piece was made, beside how the plan makes it.
  enum class Making : uint8_t { kSame, kEarlierEncoder, kOther };

  struct Hashes {
    Hash output;
    Hash source;
    Making making;
    // Of the weights as they were read then, plain and by importance. 0 if not measured.
    float energy;
    float weighted_energy;
  };

  // With an empty `manifest` there are none. `plan` must outlive this.
  RecordedPieces(FileSystem& files, const Plan& plan, std::string manifest);

  const std::string& manifest() const { return manifest_; }
  // Null if it has no such piece.
  const Hashes* find(size_t piece) const {
    const std::optional<Hashes>& found = hashes_[piece];
    return found ? &*found : nullptr;
  }
  // Whether it has the file, with any pieces.
  bool lists(size_t file) const { return is_listed_[file]; }
  // Whether it cuts the file into the plan's pieces.
  bool has_same_layout(size_t file) const { return !is_other_layout_[file]; }
  // The paths in it that the plan lacks, experts aside.
  const std::vector<std::string>& unplanned() const { return unplanned_; }

  // Writes the manifest again with these pieces as the plan makes them.
  void replace(const std::map<uint32_t, PieceDigest>& digests,
               const Supervision& supervision) const;

 private:
  std::optional<uint32_t> planned_piece(const ManifestPiece& piece) const;

  FileSystem& files_;
  const Plan& plan_;
  std::string manifest_;
  std::vector<std::optional<uint32_t>> planned_files_;  // for each of the manifest's
  std::vector<std::optional<Hashes>> hashes_;
  std::vector<bool> is_listed_;
  std::vector<bool> is_other_layout_;
  std::vector<std::string> unplanned_;
};

}  // namespace kconv
