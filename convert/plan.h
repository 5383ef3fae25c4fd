// Everything that a job will write, decided before any of it is.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "convert/graph/covariance.h"
#include "convert/graph/importance.h"
#include "convert/plan_source.h"
#include "convert/sources/weights.h"
#include "convert/type_totals.h"
#include "formats/manifest.h"

namespace kconv {

// Changing either limit changes the pieces, and with them the identity of every plan.
inline constexpr uint64_t kPieceBytes = 8 * kMiB;
inline constexpr uint64_t kPieceWeights = 8 * kMiB;

// One tensor, header or copied file within an output file.
struct Section {
  std::string name;
  TensorPtr tensor;
  const Codec* codec;
  // The type and shape that it is stored under, where the codec and the tensor do not say them.
  const StoredTensor* copied = nullptr;
  bool is_tensor = true;
  // The type that it would have had, if its rows divided into that type's blocks.
  const Codec* fallback_from = nullptr;
  bool has_choice = false;                       // a rule could have given it another type
  std::shared_ptr<const Importance> importance;  // may be null
  std::shared_ptr<const Covariance> covariance;  // only with that, and a type that compensates

  bool is_encoded() const { return !tensor->yields(*codec); }
  // Whether the values stay as they are, but for any scales that a repack has to round.
  bool is_lossless() const { return *codec == tensor->exact_codec() || *codec == kF32; }
  std::string_view type() const { return copied != nullptr ? copied->dtype->name : codec->name; }
  const Shape& shape() const { return copied != nullptr ? copied->shape : tensor->shape(); }
  uint64_t size_bytes() const { return codec->bytes_for(element_count(tensor->shape())); }
};

// The unit of hashing and of resuming. A file's pieces cover it exactly.
struct Piece {
  uint32_t section;
  uint32_t size_bytes;  // with any zeros that pad the section
  uint64_t offset_bytes;
  Tile tile;
};

struct PlannedFile {
  std::string path;         // relative to the plan's root, with each home as a folder of it
  uint64_t size_bytes = 0;  // of its pieces
  uint32_t first_piece = 0;
  uint32_t end_piece = 0;
  uint32_t first_section = 0;
  uint32_t end_section = 0;
  bool is_entry = false;                       // a loader opens it first
  bool is_selected = true;                     // this run is to write it
  uint64_t hole_bytes = 0;                     // after the pieces
  const InputFile* attributes_from = nullptr;  // whose permissions and time it takes

  uint64_t length_bytes() const { return size_bytes + hole_bytes; }
};

class Reuse;
struct Forecast;

struct Plan {
  std::string stage;
  PlanSource source;
  std::string artifact;  // the file or folder that was asked for
  bool is_folder = false;
  std::vector<std::pair<std::string, std::string>> options;

  Origin origin;  // but for the config
  std::optional<ExpertGeometry> experts;
  std::vector<Home> homes;
  // Each old file gives way as soon as its replacement is whole, and no --force is needed.
  bool is_in_place = false;
  // Why the output, though asked for, may not run as the source does. Empty if there is no reason.
  std::string doubt;
  // For experts alone: the spine and any indexer that another command must make of the same source.
  // Null if the source lacks something that they need.
  std::shared_ptr<const Plan> sequel;
  bool has_whole_spine = false;  // as its first file, and with the default types
  // Whatever is not lossless is decoded again and compared with its source.
  bool measures_error = false;
  // The user has asked for a lossy type. A repack that stands in for it may lose what it would.
  bool rounds_to_zero = false;
  std::shared_ptr<const Reuse> reuse;                // this and the next two may be null
  std::shared_ptr<CompensationCache> compensations;  // of its sections' covariances
  std::shared_ptr<const Forecast> forecast;

  std::vector<PlannedFile> files;
  std::vector<Section> sections;
  std::vector<Piece> pieces;
  // The stored forms that sections point to, where they are not the source's.
  std::vector<std::shared_ptr<const StoredTensor>> made_forms;
  // The same for types under the revision that a job began with.
  std::vector<std::shared_ptr<const Codec>> earlier_codecs;
  // Picks the paths, in the root and the homes, that a loader could take for ours, and that
  // therefore cannot stay unless they are ours. May be empty.
  std::function<bool(std::string_view)> is_confusable;
  TypeTotals totals;  // of the selected files
  std::vector<DroppedTensors> dropped;
  std::vector<std::string> notes;
  // Reasons to stop the job before it has taken hours. With any, no source is deleted.
  std::vector<std::string> warnings;

  // The artifact if it is a folder, otherwise the folder that holds it.
  std::string root() const;
  std::string real_path(std::string_view path) const { return path_within(root(), homes, path); }
  std::span<const Piece> pieces_of(const PlannedFile& file) const {
    return std::span(pieces).subspan(file.first_piece, file.end_piece - file.first_piece);
  }
  std::span<const Section> sections_of(const PlannedFile& file) const {
    return std::span(sections).subspan(file.first_section, file.end_section - file.first_section);
  }

  // Starts a file. Sections go to the end of the latest one, padded to a multiple of `alignment`.
  PlannedFile& add_file(std::string path);
  void add_section(Section section, uint64_t alignment = 1);
  // The same, and counts it in the totals if the file is selected.
  void add_tensor(Section section, uint64_t alignment = 1);
  // A section that is not a tensor.
  void add_bytes(std::string name, TensorPtr bytes);
  // A file with the bytes of the latest one, made from the same reading of the source.
  void add_copy(std::string path);
};

// The model's bytes that a piece is made from, which its source hash covers.
std::vector<Extent> reads_of(const Plan& plan, const Piece& piece);
// The inputs that those bytes of these pieces are in, in order.
std::vector<uint32_t> inputs_of(const Plan& plan, std::span<const Piece> pieces);
// A piece's reads, and then its importance.
std::vector<Extent> loads_of(const Plan& plan, const Piece& piece);

// How a piece follows from its source bytes.
Hash parameters_hash(const Plan& plan, const Piece& piece);
// The same, had that revision of its encoder made it.
Hash parameters_hash(const Section& section, const Tile& tile, uint32_t revision);
// Plans with one identity make the same files from the same source bytes.
Hash plan_identity(const Plan& plan);

// Makes that identity from its parts, in the order of files and offsets.
class IdentityHasher {
 public:
  explicit IdentityHasher(std::string_view stage) { hasher_.add_field(stage); }
  // `path` is empty unless the artifact is a folder.
  void add_file(std::string_view path, uint64_t length_bytes);
  void add_piece(uint64_t offset_bytes, const Hash& parameters);
  Hash result() const { return hasher_.result(); }

 private:
  Hasher hasher_;
};

// Where to start each file so that files stay within `most_bytes`, unless one item alone does not.
// Every file has `each_file_bytes` besides its items, and the first has `first_file_bytes` more.
// The result ends with the number of items. No file gets more than `most_items`.
std::vector<size_t> split_by_size(std::span<const uint64_t> item_bytes, uint64_t most_bytes,
                                  uint64_t each_file_bytes, uint64_t first_file_bytes = 0,
                                  uint64_t most_items = UINT64_MAX);

}  // namespace kconv
