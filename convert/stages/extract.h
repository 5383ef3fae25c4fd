#pragma once

#include <optional>

#include "convert/stages/placement.h"
#include "convert/stages/store_source.h"

namespace kconv {

// Both ends are included.
struct IndexRange {
  uint64_t first;
  uint64_t last;
};

// Picks the files that one run writes. The plan is always of them all.
class Selection {
 public:
  // A range outside the geometry is a usage error.
  Selection(const ExpertGeometry& geometry, std::optional<IndexRange> layers,
            std::optional<IndexRange> experts);
  bool contains(ExpertId id) const;

 private:
  IndexRange layers_;
  IndexRange experts_;
};

struct ExtractOptions {
  std::optional<IndexRange> layers;
  std::optional<IndexRange> experts;
  PlacementOptions placement;
  // Of a store's spine.
  std::string name;
  bool is_compact = false;
  std::string manifest;  // where the job will keep it; empty for the usual place
};

// Where one command's outputs go. Those that it does not write are empty.
struct ExtractPlaces {
  std::string store;
  std::string meta;
  std::string resident;
  std::string indexer;
  bool has_experts = true;  // in the store, or in the folders that the options name
};

// A plan for each, with the experts' last. If those replace old ones in place, so do the others.
std::vector<Plan> plan_extraction(FileSystem& files, const StoreSource& source,
                                  const ExtractPlaces& places, const ExtractOptions& options);

// The expert files alone. The artifact is their first folder.
Plan plan_experts(FileSystem& files, const StoreSource& source, const ExtractOptions& options);

// The same as if one folder had them all, whatever is there.
Plan plan_every_expert(const StoreSource& source, const std::string& folder);

// A whole store in `folder`: the experts, there unless the options name other folders, the spine,
// and any indexer. Those two are selected in the run that completes the experts.
Plan plan_store(FileSystem& files, const StoreSource& source, const std::string& folder,
                const ExtractOptions& options);

// As in Plan. Unless it is required, null in place of an input error.
std::shared_ptr<const Plan> plan_sequel(const StoreSource& source, bool is_required = false);

}  // namespace kconv
