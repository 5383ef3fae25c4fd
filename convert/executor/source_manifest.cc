#include "convert/executor/source_manifest.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/executor/zero_report.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A folder may hold links to the shards of another, with a config of its own.
std::string artifact_of_source(FileSystem& files, const PlanSource& source) {
  const std::vector<const InputFile*> shards = source.shards();
  if (source.gguf != nullptr) return artifact_of_gguf(files, shards.front()->path);
  std::string folder = files.follow_links(source.folder());
  if (shards.empty() || files.status(manifest_path_for(folder))) return folder;
  return files.follow_links(parent_path(files.follow_links(shards.front()->path)));
}

}  // namespace

SourceManifest::SourceManifest(FileSystem& files, const PlanSource& source,
                               std::span<const InputFile* const> inputs) {
  const std::string artifact = artifact_of_source(files, source);
  path = manifest_path_for(artifact);
  if (!open(files)) return;
  // Splits may share their name with a folder.
  if (head.is_folder != (source.gguf == nullptr)) {
    reader.reset();
    return;
  }
  copied_weights = source.bulk_inputs();
  for (const InputFile* shard : source.shards()) std::erase(copied_weights, shard);
  match(files, artifact, inputs);
}

SourceManifest::SourceManifest(FileSystem& files, const std::string& part,
                               std::span<const InputFile* const> inputs)
    : path(find_manifest(files, part).value_or("")) {
  if (!path.empty() && open(files)) match(files, artifact_of(files, path, head), inputs);
}

bool SourceManifest::open(FileSystem& files) {
  if (!files.status(path).value_or(FileStatus{}).is_regular ||
      !starts_as_manifest(*files.open(path, Access::kRead))) {
    return false;
  }
  head = reader.emplace(files, path).head();
  return true;
}

void SourceManifest::match(FileSystem& files, const std::string& artifact,
                           std::span<const InputFile* const> inputs) {
  head.follow_rename(artifact);
  root = head.is_folder ? artifact : parent_path(artifact);
  for (const ManifestFile& file : head.files) {
    const std::optional<FileStatus> status = files.status(join_path(root, file.path));
    const auto found = std::ranges::find_if(
        inputs, [&](const InputFile* one) { return status && status->same_file(one->status); });
    const InputFile* input = found != inputs.end() ? *found : nullptr;
    const bool is_resized = input != nullptr && input->status.size_bytes != file.size_bytes;
    listed.push_back(is_resized ? nullptr : input);
    if (!is_resized) continue;
    // No reader opens these, so nothing else finds one that was cut short.
    if (std::ranges::count(copied_weights, input) != 0) {
      fail_input(
          "{}: has {} bytes, expected {}; repair it, or if it was edited on purpose delete {}",
          input->path, input->status.size_bytes, file.size_bytes, path);
    }
    resized.push_back(input);
  }
}

bool SourceManifest::holds_weights(const ManifestPiece& piece) const {
  return !piece.type.empty() || std::ranges::count(copied_weights, listed[piece.file]) != 0;
}

void SourceManifest::for_each_weight_piece(
    const PlanSource& source, const std::function<void(const Extent&, const Hash&)>& visit) {
  if (!reader) return;
  std::map<std::pair<std::string, std::string>, Extent> moved;  // what is left of each
  source.for_each_tensor(
      [&](const std::string& name, std::string_view type, const Shape&, const Extent& data) {
        if (std::ranges::count(resized, data.input) != 0) moved[{name, std::string(type)}] = data;
      });
  reader->for_each_piece([&](const ManifestPiece& piece) {
    if (const InputFile* input = listed[piece.file]) {
      if (holds_weights(piece)) {
        visit({input, piece.offset_bytes, piece.size_bytes}, piece.digest.output);
      }
      return;
    }
    const auto found = moved.find({piece.tensor, piece.type});
    if (found == moved.end()) return;
    Extent& rest = found->second;
    // The last piece's hash may cover padding, which another writer need not keep.
    if (piece.size_bytes > rest.size_bytes) return;
    visit(rest.part(0, piece.size_bytes), piece.digest.output);
    rest = rest.part(piece.size_bytes, rest.size_bytes - piece.size_bytes);
  });
}

std::vector<std::string> SourceManifest::edit_warnings() {
  if (!reader) return {};
  std::vector<std::string> warnings;
  const auto warn = [&](const InputFile& input, std::string_view evidence) {
    warnings.push_back(fmt::format(
        "{}: is not as kconv wrote it, by {} in {}; unless it was edited on purpose, repair it",
        input.path, evidence, path));
  };
  for (const InputFile* input : resized) warn(*input, "its size");
  std::vector<uint8_t> bytes;
  reader->for_each_piece([&](const ManifestPiece& piece) {
    const InputFile*& input = listed[piece.file];
    if (input == nullptr || input->status.is_consumed || holds_weights(piece)) return;
    bytes.resize(piece.size_bytes);
    input->file->read(piece.offset_bytes, bytes);
    if (hash_of(bytes) == piece.digest.output) return;
    warn(*input, "the checksum for its " + piece.tensor);
    input = nullptr;  // it is named once
  });
  return warnings;
}

void refuse_wrong_checksum(const std::string& path, std::string_view what,
                           const std::string& manifest) {
  fail_input("{}: wrong checksum for {}; repair it, or if it was edited on purpose delete {}", path,
             what, manifest);
}

void refuse_wrong_checksum(const PlanSource& source, const Extent& place,
                           const std::string& manifest) {
  std::string what = "its contents";
  source.for_each_tensor(
      [&](const std::string& name, std::string_view, const Shape&, const Extent& data) {
        if (data.input == place.input && data.offset_bytes < place.end_bytes() &&
            place.offset_bytes < data.end_bytes()) {
          what = fmt::format("\"{}\"", name);
        }
      });
  refuse_wrong_checksum(place.input->path, what, manifest);
}

std::vector<std::string> own_edit_warnings(FileSystem& files, const PlanSource& source) {
  SourceManifest manifest(files, source, source.inputs());
  if (!manifest.reader) return {};
  std::vector<std::string> warnings = manifest.edit_warnings();
  for (const ManifestFile& file : manifest.head.files) {
    // The reader misses a shard that it needs, and the others may have been consumed.
    const bool is_shard = file.path.ends_with(".safetensors") && !contains(file.path, "/");
    if (source.gguf != nullptr || is_shard || files.status(join_path(source.folder(), file.path))) {
      continue;
    }
    warnings.push_back(
        fmt::format("{}: is missing, but {} lists it; unless it was deleted on purpose, repair it",
                    join_path(source.folder(), file.path), manifest.path));
  }
  return warnings;
}

std::vector<std::string> earlier_zeros(FileSystem& files, const PlanSource& source) {
  if (source.shards().empty()) return {};
  const SourceManifest manifest(files, source, source.shards());
  return manifest.reader ? recorded_zeros(files, manifest.path) : std::vector<std::string>();
}

std::vector<std::string> source_warnings(FileSystem& files, const PlanSource& source,
                                         const SourceHashes& hashes) {
  std::vector<std::string> warnings = hashes.edit_warnings();
  if (const auto mixture = hashes.mixture_warning()) warnings.push_back(*mixture);
  // Another input, such as an imatrix or a tokenizer, may be a download though the shards are not.
  const auto is_unpublished = [&](const InputFile* shard) {
    return hashes.published(shard->index) == nullptr;
  };
  if (std::ranges::any_of(source.shards(), is_unpublished)) {
    const std::vector<std::string> own = own_edit_warnings(files, source);
    warnings.insert(warnings.end(), own.begin(), own.end());
  }
  for (const std::string& warning : earlier_zeros(files, source)) {
    warnings.push_back(fmt::format("{}, and if it is the same delete {}", warning,
                                   manifest_path_for(artifact_of_source(files, source))));
  }
  return warnings;
}

}  // namespace kconv
