// A source that kconv wrote has a manifest in place of a download's hashes.
#pragma once

#include "convert/plan_source.h"
#include "convert/source_hashes.h"
#include "formats/manifest.h"

namespace kconv {

struct SourceManifest {
  // Looks for it beside the source, and for `inputs` among its files. Fails if a copied file of
  // weights has another size.
  SourceManifest(FileSystem& files, const PlanSource& source,
                 std::span<const InputFile* const> inputs);

  // Of a listed file: whether it is a tensor, or part of a file of weights that was copied whole.
  bool holds_weights(const ManifestPiece& piece) const;

  // Uses up the reader. In a file that was saved again with another size, a tensor is found by its
  // name and type.
  void for_each_weight_piece(const PlanSource& source,
                             const std::function<void(const Extent&, const Hash&)>& visit);

  std::string path;
  std::optional<ManifestReader> reader;  // empty if the source has no manifest
  std::string root;                      // of the head's files
  ManifestHead head;
  // For each of those. Null if it is none of the inputs, or has another size by now.
  std::vector<const InputFile*> listed;
  std::vector<const InputFile*> resized;
  std::vector<const InputFile*> copied_weights;  // such as a module's
};

// For such a source's headers and small files that have changed or gone, since people edit those.
std::vector<std::string> own_edit_warnings(FileSystem& files, const PlanSource& source);

// The warnings of zeros that such a source's manifest has. Converting may have hidden the zeros.
std::vector<std::string> earlier_zeros(FileSystem& files, const PlanSource& source);

// All that the manifest and any downloads' records have against a source, short of damaged weights.
std::vector<std::string> source_warnings(FileSystem& files, const PlanSource& source,
                                         const SourceHashes& hashes);

}  // namespace kconv
