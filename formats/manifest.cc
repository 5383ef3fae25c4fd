#include "formats/manifest.h"

#include <algorithm>

#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/limits.h"

namespace kconv {
namespace {

constexpr std::string_view kManifestFormat = "kconv-manifest";
constexpr std::string_view kLinkFormat = "kconv-home";
constexpr uint64_t kManifestVersion = 1;

// Another place is recorded in two ways: the relative path holds if both were moved together, and
// the absolute one if only the record was.
template <class... Fields>
void add_place(RecordWriter& log, const std::string& log_path, const std::string& place,
               const Fields&... fields) {
  log.add(fields..., relative_path(place, parent_path(log_path)), absolute_path(place));
}

std::string read_place(FileSystem& files, const RecordReader& log, const std::string& log_path,
                       size_t field) {
  const std::string near = join_path(parent_path(log_path), log.text(field));
  const std::string far = log.text(field + 1);
  if (!far.starts_with('/')) log.refuse();
  const bool is_near = files.status(near) || files.status(journal_path_for(near));
  return is_near && !same_place(near, far) ? absolute_path(near) : far;
}

ExpertGeometry read_geometry(const RecordReader& log) {
  const auto count = [&](size_t field) { return static_cast<uint32_t>(log.number(field)); };
  const ExpertGeometry geometry{count(1), count(2), count(3), log.number(4)};
  if (!geometry.is_plausible()) log.refuse();
  return geometry;
}

}  // namespace

std::string manifest_path_for(const std::string& artifact) {
  return named_path(artifact) + std::string(kManifestEnding);
}

bool starts_as_manifest(const File& file) { return file_starts_with(file, kManifestFormat); }

std::string path_within(const std::string& root, std::span<const Home> homes,
                        std::string_view name) {
  for (const Home& home : homes) {
    const std::string_view first = name.substr(0, name.find('/'));
    if (!home.path.empty() && first == home.name) {
      return home.path + std::string(name.substr(first.size()));
    }
  }
  return join_path(root, name);
}

void write_log(FileSystem& files, const std::string& path,
               const std::function<void(RecordWriter&)>& add) {
  const std::unique_ptr<File> file = files.open(temporary_beside(path), Access::kCreate);
  RecordWriter log(*file);
  add(log);
  log.flush();
  file->sync();
  files.rename(temporary_beside(path), path);
  files.sync_directory(parent_path(path));
}

void write_home_link(FileSystem& files, const std::string& link, const std::string& manifest,
                     bool consumes) {
  write_log(files, link, [&](RecordWriter& log) {
    log.add(kLinkFormat, kManifestVersion);
    add_place(log, link, manifest, "manifest");
    if (consumes) log.add("consumes");
  });
}

bool is_link_of_consumer(FileSystem& files, const std::string& link) {
  const std::unique_ptr<File> file = files.open(link, Access::kRead);
  RecordReader log(*file, link);
  return log.expect_format(kLinkFormat, kManifestVersion) && log.next() && log.next() &&
         log.tag() == "consumes";
}

std::optional<std::string> read_home_link(FileSystem& files, const std::string& link) {
  if (!files.status(link).value_or(FileStatus{}).is_regular) return std::nullopt;
  const std::unique_ptr<File> file = files.open(link, Access::kRead);
  if (!file_starts_with(*file, kLinkFormat)) return std::nullopt;
  RecordReader log(*file, link);
  if (!log.expect_format(kLinkFormat, kManifestVersion) || !log.next()) log.refuse();
  return read_place(files, log, link, 1);
}

SourceStamp SourceStamp::of(const InputFile& input) {
  return {input.name, input.status.size_bytes, static_cast<uint64_t>(input.status.modified_ns),
          static_cast<uint64_t>(input.status.changed_ns),
          input.status.is_consumed ? 0 : input.status.inode};
}

SourceStamp SourceStamp::read(const RecordReader& record) {
  return {record.text(1), record.number(2), record.number(3), record.number(4),
          record.has(5) ? record.number(5) : 0};
}

void SourceStamp::write(RecordWriter& log) const {
  log.add("source", name, size_bytes, modified_ns, changed_ns, inode);
}

bool SourceStamp::operator==(const SourceStamp& other) const {
  return name == other.name && size_bytes == other.size_bytes && modified_ns == other.modified_ns &&
         changed_ns == other.changed_ns && (inode == other.inode || inode == 0 || other.inode == 0);
}

uint32_t read_source_number(const RecordReader& record) {
  if (record.number(1) >= UINT32_MAX) record.refuse();
  return static_cast<uint32_t>(record.number(1));
}

SourceRange read_zero_range(const RecordReader& record) {
  if (std::max(record.number(2), record.number(3)) > INT64_MAX) record.refuse();
  return {read_source_number(record), record.number(2), record.number(3)};
}

void write_zero_range(RecordWriter& log, const SourceRange& range) {
  log.add("zeros", uint64_t{range.source}, range.offset_bytes, range.size_bytes);
}

Distortion read_distortion(const RecordReader& record, size_t first_field) {
  if (!record.has(first_field)) return {};
  return {record.real(first_field), record.real(first_field + 1), record.real(first_field + 2),
          record.real(first_field + 3)};
}

std::string ManifestHead::option(std::string_view name) const {
  std::string found;
  for (const auto& [key, value] : options) found = key == name ? value : found;
  return found;
}

void ManifestHead::follow_rename(const std::string& artifact_path) {
  if (is_folder) return;
  const std::string name = file_name(artifact_path);
  const std::string old_name = file_name(artifact);
  for (uint32_t i = 0; i < files.size(); ++i) {
    std::string& path = files[i].path;
    if (SplitName::parse(path)) {
      path = SplitName::of(name, i + 1, files.size()).path();
    } else if (path.starts_with(old_name)) {
      path.replace(0, old_name.size(), name);
    }
  }
}

ManifestWriter::ManifestWriter(FileSystem& files, std::string path, const ManifestHead& head)
    : files_(files),
      path_(std::move(path)),
      file_(files.open(temporary_beside(path_), Access::kCreate)),
      log_(*file_) {
  log_.add(kManifestFormat, kManifestVersion);
  log_.add("plan", head.stage, head.plan, head.planned_files);
  log_.add("artifact", head.is_folder ? "folder" : "file", head.artifact);
  for (const auto& [name, value] : head.options) log_.add("option", name, value);
  for (const SourceStamp& source : head.sources) source.write(log_);
  for (const uint32_t source : head.checked) log_.add("checked", uint64_t{source});
  for (const SourceRange& range : head.zeros) write_zero_range(log_, range);
  for (const std::string& warning : head.earlier_zeros) log_.add("earlier-zeros", warning);
  log_.add("origin", head.origin.config, head.origin.resident_sample, head.origin.expert_sample);
  if (!head.remains.empty()) log_.add("remains", head.remains);
  if (head.origin.norms != Hash{}) log_.add("norms", head.origin.norms);
  if (head.origin.residents != Hash{}) log_.add("residents", head.origin.residents);
  if (const std::optional<ExpertGeometry>& experts = head.experts) {
    log_.add("experts", experts->first_layer, experts->end_layer, experts->experts_per_layer,
             experts->file_bytes);
  }
  if (head.follows_replacement) log_.add("follows-replacement");
  for (const Home& home : head.homes) {
    home.path.empty() ? log_.add("folder", home.name)
                      : add_place(log_, path_, home.path, "home", home.name);
  }
  for (const ManifestFile& file : head.files) {
    log_.add(file.is_entry ? "entry" : "file", file.path, file.size_bytes, file.modified_ns,
             file.hole_bytes);
  }
  log_.add("body");
  log_.flush();
}

void ManifestWriter::add_piece(const ManifestPiece& piece) {
  add_with_distortion(log_, piece.digest.distortion, "piece", piece.file, piece.offset_bytes,
                      piece.size_bytes, piece.tensor, piece.type, piece.digest.output,
                      piece.digest.source, piece.parameters, piece.digest.inexact_scales);
}

void ManifestWriter::add_source_config(std::string_view json) { log_.add("config", json); }

void ManifestWriter::add_source_tensor(std::string_view name, std::string_view type,
                                       const Shape& shape, const Extent& data) {
  log_.add("tensor", data.input->index, data.offset_bytes, name, type, to_string(shape));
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
  if (!log_.expect_format(kManifestFormat, kManifestVersion)) log_.refuse();
  while (log_.next()) {
    const std::string_view tag = log_.tag();
    kListLimit.check(
        head_.files.size() + head_.options.size() + head_.sources.size() + head_.homes.size(),
        path);
    if (tag == "body") {
      if (head_.experts && head_.homes.empty()) break;
      return;
    }
    if (tag == "file" || tag == "entry") {
      head_.files.push_back(
          {log_.inner_path(1), log_.number(2), tag == "entry", log_.number(3), log_.number(4)});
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
    } else if (tag == "checked") {
      head_.checked.push_back(read_source_number(log_));
    } else if (tag == "zeros") {
      head_.zeros.push_back(read_zero_range(log_));
    } else if (tag == "earlier-zeros") {
      head_.earlier_zeros.push_back(log_.text(1));
    } else if (tag == "origin") {
      head_.origin = {log_.hash(1), log_.hash(2), log_.hash(3)};
    } else if (tag == "remains") {
      head_.remains = log_.text(1);
    } else if (tag == "norms") {
      head_.origin.norms = log_.hash(1);
    } else if (tag == "residents") {
      head_.origin.residents = log_.hash(1);
    } else if (tag == "experts") {
      head_.experts = read_geometry(log_);
    } else if (tag == "follows-replacement") {
      head_.follows_replacement = true;
    } else if (tag == "folder" || tag == "home") {
      head_.homes.push_back({log_.text(1) == "." ? "." : log_.inner_path(1),
                             tag == "home" ? read_place(files, log_, path, 2) : ""});
    }
  }
  log_.refuse();
}

void ManifestReader::for_each_piece(const std::function<void(const ManifestPiece&)>& visit,
                                    const std::function<void(const RecordReader&)>& visit_other) {
  while (log_.next()) {
    if (log_.tag() == "end") return;
    if (log_.tag() != "piece") {
      if (visit_other) visit_other(log_);
      continue;
    }
    const ManifestPiece piece{
        .file = log_.number(1),
        .offset_bytes = log_.number(2),
        .size_bytes = log_.number(3),
        .tensor = log_.text(4),
        .type = log_.text(5),
        .parameters = log_.hash(8),
        .digest = {log_.hash(6), log_.hash(7), log_.number(9), read_distortion(log_, 10)}};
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
