#include "convert/first_split.h"

#include "convert/executor/output_lock.h"
#include "convert/graph/leaves.h"
#include "convert/plan.h"
#include "convert/source_hashes.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/remains.h"
#include "quant/error.h"

namespace kconv {
namespace {

// The records that a job would make of a file that is only this header.
std::vector<ManifestPiece> pieces_of(const std::string& header) {
  Plan plan{};
  plan.add_file("");
  plan.add_bytes("header", literal_bytes(header));
  std::vector<ManifestPiece> pieces;
  for (const Piece& piece : plan.pieces) {
    const Hash output = hash_of(bytes_of(header).subspan(piece.offset_bytes, piece.size_bytes));
    pieces.push_back({0,
                      piece.offset_bytes,
                      piece.size_bytes,
                      "header",
                      "",
                      parameters_hash(plan, piece),
                      {output, hash_of({})}});
  }
  return pieces;
}

// A manifest with its first file's records replaced.
class ManifestEdit {
 public:
  ManifestEdit(FileSystem& files, std::string path, const std::string& header)
      : files_(files), path_(std::move(path)), pieces_(pieces_of(header)) {
    ManifestReader reader(files, path_);
    head_ = reader.head();
    IdentityHasher identity(head_.stage);
    identity.add_file("", header.size());
    for (const ManifestPiece& piece : pieces_) {
      identity.add_piece(piece.offset_bytes, piece.parameters);
    }
    reader.for_each_piece([&](const ManifestPiece& piece) {
      if (piece.file == 0) {
        old_pieces_.push_back(piece);
        return;
      }
      if (piece.offset_bytes == 0) identity.add_file("", head_.files[piece.file].size_bytes);
      identity.add_piece(piece.offset_bytes, piece.parameters);
    });
    head_.plan = identity.result();
  }

  size_t file_count() const { return head_.files.size(); }

  // Whether the manifest as it stands has these bytes for the first file.
  bool records(std::string_view bytes) const {
    return head_.files.front().size_bytes == bytes.size() &&
           std::ranges::all_of(old_pieces_, [&](const ManifestPiece& piece) {
             return hash_of(bytes_of(bytes).subspan(piece.offset_bytes, piece.size_bytes)) ==
                    piece.digest.output;
           });
  }

  void write(const FileStatus& first, const KeyEdits& edits) {
    head_.files.front().size_bytes = first.size_bytes;
    head_.files.front().modified_ns = first.modified_ns;
    edits.add_options(head_.options);
    ManifestWriter writer(files_, path_, head_);
    for (const ManifestPiece& piece : pieces_) writer.add_piece(piece);
    ManifestReader(files_, path_)
        .for_each_piece(
            [&](const ManifestPiece& piece) {
              if (piece.file != 0) writer.add_piece(piece);
            },
            [&](const RecordReader& record) { writer.add_copy_of(record); });
    writer.commit();
  }

 private:
  FileSystem& files_;
  std::string path_;
  std::vector<ManifestPiece> pieces_;
  std::vector<ManifestPiece> old_pieces_;
  ManifestHead head_;
};

// Any other value can be set again.
void refuse_losing_lists(FileSystem& files, const GgufModel& model, const EditOptions& options) {
  const std::string artifact = artifact_of_gguf(files, model.inputs.front()->path);
  const std::string remains = remains_folder_for(files, artifact, options.manifest);
  if (!read_consumer(files, remains)) return;
  for (const GgufMetadata::Entry& entry : model.metadata.entries()) {
    if (entry.type != GgufType::kArray || !options.edits.touches(entry.key)) continue;
    fail_usage(
        "{}: is the only copy, and no edit could put the list \"{}\" back; leave that key as it "
        "is, "
        "or to give it up delete {}",
        artifact, entry.key, remains);
  }
}

std::string edited_header(const GgufModel& model, const KeyEdits& edits) {
  const InputFile& first = *model.inputs.front();
  if (!model.tensors.empty() && model.tensors.front().data.input == &first) {
    fail_input(
        "{}: holds tensors as well as keys, and so must be written again; give the same changes to "
        "\"kconv split --no-tensor-first-split\" or \"kconv merge\"",
        first.path);
  }
  GgufMetadata metadata = model.metadata;
  remove_layout_keys(metadata);
  edits.apply(metadata);
  if (SplitName::parse(first.path)) {
    set_split_keys(metadata, 0, model.inputs.size(), model.tensors.size());
  }
  return gguf_header(metadata, {});
}

}  // namespace

EditReport edit_first_split(FileSystem& files, const std::string& path,
                            const EditOptions& options) {
  const std::optional<SplitName> split = SplitName::parse(path);
  std::string manifest_path = options.manifest;
  if (manifest_path.empty()) {
    manifest_path = manifest_path_for(split ? artifact_of_splits(files, split->prefix) : path);
  } else if (!files.status(manifest_path)) {
    fail_input("{}: no such manifest; check the path", manifest_path);
  }
  std::optional<OutputLock> output_lock;
  if (!options.is_dry_run) output_lock.emplace(files, path);
  const Journal lock(files, journal_path_for(manifest_path),
                     options.is_dry_run ? std::nullopt : std::optional(Lock::kExclusive));
  if (is_unfinished(files, manifest_path)) {
    fail_usage("{}: is unfinished, as {} shows; run the command that began it again first", path,
               journal_path_for(manifest_path));
  }

  const GgufModel model = read_gguf(files, path);
  refuse_losing_lists(files, model, options);
  const InputFile& first = *model.inputs.front();
  const std::string header = edited_header(model, options.edits);
  const std::string old_header = read_whole(*first.file);
  std::optional<ManifestEdit> manifest;
  if (files.status(manifest_path)) manifest.emplace(files, manifest_path, header);
  // The manifest is replaced first, so after a crash it has the new header already.
  const bool is_same_set = manifest && manifest->file_count() == model.inputs.size();
  const bool is_recorded = is_same_set && manifest->records(header);
  if (manifest && !is_recorded && !(is_same_set && manifest->records(old_header))) {
    fail_input(
        "{}: is not what {} records; repeat any edit that was cut short, restore the file, or "
        "delete that manifest",
        first.path, manifest_path);
  }

  const PlanSource source{.gguf = &model};
  EditReport report{.path = first.path,
                    .manifest = manifest ? manifest_path : "",
                    .size_bytes = header.size(),
                    .untouched_splits = model.inputs.size() - 1,
                    .was_finished = header == old_header,
                    .warnings = SourceHashes(files, source).edit_warnings()};
  if (options.is_dry_run || report.was_finished) return report;

  const std::string temporary = temporary_beside(first.path);
  try {
    const std::unique_ptr<File> file = files.open(temporary, Access::kCreate);
    file->write(0, bytes_of(header));
    files.copy_attributes(
        {.modified_ns = file->status().modified_ns, .permissions = first.status.permissions},
        temporary);
    file->sync();
    if (manifest) manifest->write(file->status(), is_recorded ? KeyEdits() : options.edits);
    files.rename(temporary, first.path);
  } catch (...) {
    files.remove(temporary);
    files.remove(temporary_beside(manifest_path));
    throw;
  }
  files.sync_directory(parent_path(first.path));
  return report;
}

}  // namespace kconv
