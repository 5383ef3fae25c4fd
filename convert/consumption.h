// What deleting a plan's source as it is used would take away.
#pragma once

#include "convert/plan.h"
#include "formats/remains.h"

namespace kconv {

struct Consumption {
  struct Shard {
    const InputFile* input;
    // The file and then the links that lead to it, with the shard's own name last.
    std::vector<std::string> paths;
    std::string reason_to_keep;  // empty if it is to be deleted
    bool has_download_hash = false;
    std::vector<uint32_t> pieces;  // that are made from it
  };

  // The plan's source was opened through `source_files`. Both must outlive this. `manifest`
  // is as in JobOptions.
  Consumption(FileSystem& files, ConsumableFiles& source_files, const Plan& plan,
              const std::string& manifest = "");

  // Whether any shard that is still there is to go.
  bool deletes() const;

  ConsumableFiles& source;
  std::vector<Shard> shards;
  std::vector<std::string> losses;  // what the output cannot give back
};

}  // namespace kconv
