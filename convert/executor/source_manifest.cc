#include "convert/executor/source_manifest.h"

#include <algorithm>

#include "formats/io/path.h"
#include "formats/journal.h"

namespace kconv {

SourceManifest::SourceManifest(FileSystem& files, const PlanSource& source,
                               std::span<const InputFile* const> inputs) {
  const std::string artifact = source.gguf != nullptr
                                   ? artifact_of_gguf(files, source.shards().front()->path)
                                   : files.follow_links(source.folder());
  path = manifest_path_for(artifact);
  if (!files.status(path).value_or(FileStatus{}).is_regular ||
      !starts_as_manifest(*files.open(path, Access::kRead))) {
    return;
  }
  head = reader.emplace(files, path).head();
  // Splits may share their name with a folder.
  if (head.is_folder != (source.gguf == nullptr)) {
    reader.reset();
    return;
  }
  head.follow_rename(artifact);
  root = head.is_folder ? artifact : parent_path(artifact);
  for (const ManifestFile& file : head.files) {
    const std::optional<FileStatus> status = files.status(join_path(root, file.path));
    const auto input = std::ranges::find_if(inputs, [&](const InputFile* one) {
      return status && status->same_file(one->status) && status->size_bytes == file.size_bytes;
    });
    listed.push_back(input != inputs.end() ? *input : nullptr);
  }
}

}  // namespace kconv
