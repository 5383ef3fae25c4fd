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
  // The same for a store's spine, or the prefix of its indexer, which may share the store's.
  SourceManifest(FileSystem& files, const std::string& part,
                 std::span<const InputFile* const> inputs);

  // Of a listed file: whether it is a tensor, or part of a file of weights that was copied whole.
  bool holds_weights(const ManifestPiece& piece) const;

  // Uses up the reader. In a file that was saved again with another size, a tensor is found by its
  // name and type.
  void for_each_weight_piece(const PlanSource& source,
                             const std::function<void(const Extent&, const Hash&)>& visit);
  // For headers and small files that have changed, since people edit those. Uses up the reader.
  std::vector<std::string> edit_warnings();

  std::string path;
  std::optional<ManifestReader> reader;  // empty if the source has no manifest
  std::string root;                      // of the head's files
  ManifestHead head;
  // For each of those. Null if it is none of the inputs, or has another size by now.
  std::vector<const InputFile*> listed;
  std::vector<const InputFile*> resized;
  std::vector<const InputFile*> copied_weights;  // such as a module's

 private:
  bool open(FileSystem& files);
  void match(FileSystem& files, const std::string& artifact,
             std::span<const InputFile* const> inputs);
};

// `what` is a part of the file at `path`.
[[noreturn]] void refuse_wrong_checksum(const std::string& path, std::string_view what,
                                        const std::string& manifest);
// Names the tensor that is at `place`, if any is.
[[noreturn]] void refuse_wrong_checksum(const PlanSource& source, const Extent& place,
                                        const std::string& manifest);

// For such a source's headers and small files that have changed or gone, since people edit those.
std::vector<std::string> own_edit_warnings(FileSystem& files, const PlanSource& source);

// The warnings of zeros that such a source's manifest has. Converting may have hidden the zeros.
std::vector<std::string> earlier_zeros(FileSystem& files, const PlanSource& source);

// All that the manifest and any downloads' records have against a source, short of damaged weights.
std::vector<std::string> source_warnings(FileSystem& files, const PlanSource& source,
                                         const SourceHashes& hashes);

}  // namespace kconv
