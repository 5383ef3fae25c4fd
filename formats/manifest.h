// The record of a finished artifact. The format is in docs/manifest.md.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "formats/expert_store.h"
#include "formats/io/input_file.h"
#include "formats/record_log.h"
#include "formats/shape.h"
#include "formats/zero_ranges.h"
#include "quant/distortion.h"

namespace kconv {

inline constexpr std::string_view kManifestEnding = ".kconv";

std::string manifest_path_for(const std::string& artifact);
bool starts_as_manifest(const File& file);

// While these are equal, a source file is taken to be unchanged. Otherwise its bytes decide.
struct SourceStamp {
  std::string name;
  uint64_t size_bytes = 0;
  uint64_t modified_ns = 0;
  uint64_t changed_ns = 0;
  // One "touch" gives a model and its fine-tune the same times. 0 is unknown, and equals any.
  uint64_t inode = 0;

  static SourceStamp of(const InputFile& input);
  static SourceStamp read(const RecordReader& record);
  void write(RecordWriter& log) const;
  bool operator==(const SourceStamp& other) const;
};

// The number of a source, in the first field.
uint32_t read_source_number(const RecordReader& record);
SourceRange read_zero_range(const RecordReader& record);
void write_zero_range(RecordWriter& log, const SourceRange& range);

// What filling a piece found out.
struct PieceDigest {
  Hash output;
  Hash source;
  uint64_t inexact_scales = 0;
  Distortion distortion;  // zero unless it was measured
};

// A record that ends in the four sums, which are left off if they are zero.
template <class... Fields>
void add_with_distortion(RecordWriter& log, const Distortion& sums, const Fields&... fields) {
  if (sums == Distortion{}) {
    log.add(fields...);
  } else {
    log.add(fields..., sums.error, sums.energy, sums.weighted_error, sums.weighted_energy);
  }
}
Distortion read_distortion(const RecordReader& record, size_t first_field);

// Tells checkpoints apart, so that artifacts can be seen to belong together. Each hash of weights
// is zero where it was not taken.
struct Origin {
  Hash config;
  Hash resident_sample;
  Hash expert_sample;
  Hash norms;  // to tell whether a spine with no manifest is these experts': see hash_of_norms()
  Hash residents;  // of every byte that a whole spine is made from

  bool has_other_residents(const Origin& other) const {
    return differ(resident_sample, other.resident_sample) || differ(residents, other.residents);
  }
  bool has_other_weights(const Origin& other) const {
    return has_other_residents(other) || differ(expert_sample, other.expert_sample);
  }

 private:
  static bool differ(const Hash& a, const Hash& b) { return a != b && a != Hash{} && b != Hash{}; }
};

// A folder of expert files. It may lie outside its artifact, on another drive.
struct Home {
  std::string name;  // the folder that its files' paths start with, or "."
  std::string path;  // empty if it is that folder of the artifact
};

// Where the file or folder called `name` within an artifact really is.
std::string path_within(const std::string& root, std::span<const Home> homes,
                        std::string_view name);

// Writes a small file of records so that it appears whole or not at all.
void write_log(FileSystem& files, const std::string& path,
               const std::function<void(RecordWriter&)>& add);

// A home outside its artifact has, in place of a manifest, a link to the artifact's.
void write_home_link(FileSystem& files, const std::string& link, const std::string& manifest,
                     bool consumes);
// For a link that is there: whether its job was to consume its source.
bool is_link_of_consumer(FileSystem& files, const std::string& link);
// Empty unless there is such a link at the path.
std::optional<std::string> read_home_link(FileSystem& files, const std::string& link);

struct ManifestFile {
  std::string path;  // relative to the artifact if it is a folder, otherwise to its folder
  uint64_t size_bytes;
  bool is_entry;  // a loader opens it first
  uint64_t modified_ns = 0;
  uint64_t hole_bytes = 0;  // at the end, and part of the size
};

struct ManifestPiece {
  uint64_t file;  // among the manifest's files
  uint64_t offset_bytes;
  uint64_t size_bytes;
  std::string tensor;
  std::string type;
  Hash parameters;
  PieceDigest digest;
};

// The part that is small, and enough for a check of sizes.
struct ManifestHead {
  std::string stage;
  Hash plan;
  std::string artifact;  // relative to the manifest's folder
  bool is_folder = false;
  uint64_t planned_files = 0;  // more than are listed, if runs have selected only some
  std::vector<std::pair<std::string, std::string>> options;
  std::vector<SourceStamp> sources;
  std::vector<uint32_t> checked;  // the sources that had their download's hash, or their manifest's
  std::vector<SourceRange> zeros;
  std::vector<std::string>
      earlier_zeros;  // warnings from the manifest of a source that kconv wrote
  Origin origin;
  std::optional<ExpertGeometry> experts;
  std::vector<Home> homes;
  std::vector<ManifestFile> files;
  bool follows_replacement = false;  // another job rewrote experts that this one does not list
  std::string remains;  // the absolute path of that folder, if the job was to consume its source

  // The last with that name, or empty.
  std::string option(std::string_view name) const;
  bool is_partial() const { return files.size() < planned_files; }
  // A file and its manifest may have been renamed together. Makes the paths follow.
  void follow_rename(const std::string& artifact_path);
};

// Call the methods in the order declared. The manifest appears only on commit().
class ManifestWriter {
 public:
  ManifestWriter(FileSystem& files, std::string path, const ManifestHead& head);
  // In the order of files and offsets.
  void add_piece(const ManifestPiece& piece);
  void add_source_config(std::string_view json);
  void add_source_tensor(std::string_view name, std::string_view type, const Shape& shape,
                         const Extent& data);
  // Any record of another manifest's body but its pieces.
  void add_copy_of(const RecordReader& record) { log_.add_line(record.line()); }
  void commit();

 private:
  FileSystem& files_;
  std::string path_;
  std::unique_ptr<File> file_;
  RecordWriter log_;
};

class ManifestReader {
 public:
  // Reads the head alone.
  ManifestReader(FileSystem& files, const std::string& path);
  const ManifestHead& head() const { return head_; }
  // Reads the rest, which can be done once. `visit_other` gets the records that are not pieces.
  void for_each_piece(const std::function<void(const ManifestPiece&)>& visit,
                      const std::function<void(const RecordReader&)>& visit_other = nullptr);

 private:
  std::unique_ptr<File> file_;
  RecordReader log_;
  ManifestHead head_;
};

}  // namespace kconv
