#include "formats/manifest.h"

#include <array>

#include "formats/gguf.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

constexpr std::string_view kFormat = "kconv-manifest";
constexpr uint64_t kVersion = 1;

}  // namespace

std::string manifest_path_for(const std::string& artifact) {
  return named_path(artifact) + ".kconv";
}

bool starts_as_manifest(const File& file) {
  std::array<uint8_t, kFormat.size()> start{};
  if (file.status().size_bytes >= start.size()) file.read(0, start);
  return text_of(start) == kFormat;
}

SourceStamp SourceStamp::of(const InputFile& input) {
  return {input.name, input.status.size_bytes, static_cast<uint64_t>(input.status.modified_ns),
          static_cast<uint64_t>(input.status.changed_ns)};
}

SourceStamp SourceStamp::read(const RecordReader& record) {
  return {record.text(1), record.number(2), record.number(3), record.number(4)};
}

void SourceStamp::write(RecordWriter& log) const {
  log.add("source", name, size_bytes, modified_ns, changed_ns);
}

void ManifestHead::follow_rename(const std::string& artifact_path) {
  if (is_folder) return;
  const std::string name = file_name(artifact_path);
  for (uint32_t i = 0; i < files.size(); ++i) {
    files[i].path = files.size() == 1 ? name : SplitName::of(name, i + 1, files.size()).path();
  }
}

ManifestWriter::ManifestWriter(FileSystem& files, std::string path, const ManifestHead& head)
    : files_(files),
      path_(std::move(path)),
      file_(files.open(temporary_beside(path_), Access::kCreate)),
      log_(*file_) {
  log_.add(kFormat, kVersion);
  log_.add("plan", head.stage, head.plan, head.planned_files);
  log_.add("artifact", head.is_folder ? "folder" : "file", head.artifact);
  for (const auto& [name, value] : head.options) log_.add("option", name, value);
  for (const SourceStamp& source : head.sources) source.write(log_);
  for (const ManifestFile& file : head.files) {
    log_.add(file.is_entry ? "entry" : "file", file.path, file.size_bytes, file.modified_ns);
  }
  log_.add("body");
  log_.flush();
}

void ManifestWriter::add_piece(const ManifestPiece& piece) {
  log_.add("piece", piece.file, piece.offset_bytes, piece.size_bytes, piece.tensor, piece.type,
           piece.digest.output, piece.digest.source, piece.parameters, piece.digest.inexact_scales);
}

void ManifestWriter::add_source_config(std::string_view json) { log_.add("config", json); }

void ManifestWriter::add_source_tensor(const StoredTensor& tensor) {
  log_.add("tensor", tensor.data.input->index, tensor.data.offset_bytes, tensor.name,
           tensor.dtype->name, to_string(tensor.shape));
}

void ManifestWriter::commit() {
  log_.add("end");
  log_.flush();
  file_->sync();
  files_.rename(temporary_beside(path_), path_);
  files_.sync_directory(parent_path(path_));
}

// Records with other tags are skipped, here and below, so that a version can gain some.
ManifestReader::ManifestReader(FileSystem& files, const std::string& path)
    : file_(files.open(path, Access::kRead)), log_(*file_, path) {
  if (!log_.expect_format(kFormat, kVersion)) log_.refuse();
  while (log_.next()) {
    const std::string_view tag = log_.tag();
    if (tag == "body") return;
    if (tag == "file" || tag == "entry") {
      head_.files.push_back({log_.inner_path(1), log_.number(2), tag == "entry", log_.number(3)});
    } else if (tag == "plan") {
      head_.stage = log_.text(1);
      head_.plan = log_.hash(2);
      head_.planned_files = log_.number(3);
    } else if (tag == "artifact") {
      head_.is_folder = log_.text(1) == "folder";
      head_.artifact = log_.text(2);
    } else if (tag == "option") {
      head_.options.emplace_back(log_.text(1), log_.text(2));
    } else if (tag == "source") {
      head_.sources.push_back(SourceStamp::read(log_));
    }
  }
  log_.refuse();
}

void ManifestReader::for_each_piece(const std::function<void(const ManifestPiece&)>& visit) {
  while (log_.next()) {
    if (log_.tag() == "end") return;
    if (log_.tag() != "piece") continue;
    const ManifestPiece piece{.file = log_.number(1),
                              .offset_bytes = log_.number(2),
                              .size_bytes = log_.number(3),
                              .tensor = log_.text(4),
                              .type = log_.text(5),
                              .parameters = log_.hash(8),
                              .digest = {log_.hash(6), log_.hash(7), log_.number(9)}};
    if (piece.file >= head_.files.size()) log_.refuse();
    const uint64_t file_bytes = head_.files[piece.file].size_bytes;
    if (piece.offset_bytes > file_bytes || piece.size_bytes > file_bytes - piece.offset_bytes) {
      log_.refuse();
    }
    visit(piece);
  }
  log_.refuse();
}

}  // namespace kconv
