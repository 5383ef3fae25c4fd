// Which folders each expert file goes to.
#pragma once

#include <vector>

#include "formats/expert_store.h"
#include "formats/io/file_system.h"

namespace kconv {

struct PlacementOptions {
  // Experts are dealt out to these in turn, so a folder that is named twice gets twice the share.
  std::vector<std::string> out_folders;
  // Every expert file in these is replaced, and then also every one in `out_folders`.
  std::vector<std::string> replaced_folders;
  bool force = false;  // replace even what looks like another model's experts
};

class Placement {
 public:
  // Lists the folders whose files are to be replaced.
  Placement(FileSystem& files, const ExpertGeometry& geometry, const PlacementOptions& options);

  // Each folder once, those that are replaced first.
  const std::vector<std::string>& folders() const { return folders_; }
  bool goes_to(size_t expert, size_t folder) const { return (masks_[expert] >> folder & 1) != 0; }
  size_t copy_count(size_t expert) const { return std::popcount(masks_[expert]); }
  // Sends the experts that have no folder to the first.
  void house_the_homeless();

 private:
  size_t add_folder(const std::string& folder);
  void add_existing(FileSystem& files, const ExpertGeometry& geometry, size_t folder, bool force);

  std::vector<std::string> folders_;
  std::vector<uint32_t> masks_;  // a bit for each folder
};

}  // namespace kconv
