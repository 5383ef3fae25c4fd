// What belongs with a store folder, an expert folder or a spine that the user named.
#pragma once

#include "formats/manifest.h"
#include "verify/verify.h"

namespace kconv {

struct StorePart {
  std::string path;
  std::string manifest;  // empty if none answers for it
};

struct StoreParts {
  std::vector<StorePart> spines;
  std::vector<StorePart> homes;
  std::vector<StorePart> others;  // the indexer's prefix, meta/ and resident/
  std::string artifact;           // of the manifest that was found first, if that has experts
  std::string folder;             // if the store's own was named, and has no manifest
  // Empty if only a manifest gives it, or nothing does.
  std::optional<ExpertGeometry> geometry;

  // The homes first.
  std::vector<StorePart> all() const {
    std::vector<StorePart> parts = homes;
    parts.insert(parts.end(), spines.begin(), spines.end());
    parts.insert(parts.end(), others.begin(), others.end());
    return parts;
  }
};

// Empty if `named` is no part of a store.
std::optional<StoreParts> find_store_parts(FileSystem& files, const std::string& named,
                                           const VerifyOptions& options);

// `path` is a config.json or its folder.
ExpertGeometry geometry_in_config(FileSystem& files, std::string path);

}  // namespace kconv
