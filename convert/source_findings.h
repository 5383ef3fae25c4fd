#pragma once

#include <set>

#include "convert/plan_source.h"
#include "formats/manifest.h"

namespace kconv {

// What reading a source has shown. Files are numbered as in PlanSource::inputs().
struct SourceFindings {
  std::vector<SourceRange> zeros;
  std::set<uint32_t> checked;  // these have their download's hash, or their manifest's

  void add(const SourceFindings& other);
  // Of findings that number the files as `recorded` does, those that hold for `source`. A file with
  // other times may be a new download.
  SourceFindings carried_over(std::span<const SourceStamp> recorded,
                              const PlanSource& source) const;

  static SourceFindings of(const ManifestHead& head) {
    return {head.zeros, {head.checked.begin(), head.checked.end()}};
  }
};

}  // namespace kconv
