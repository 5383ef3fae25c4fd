// Judges an artifact.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/lanes.h"
#include "formats/expert_store.h"
#include "formats/io/file_system.h"

namespace kconv {

enum class ProblemKind : uint8_t {
  kMissing,
  kWrongSize,
  kStray,
  kBadChecksum,
  kMalformed,
  kUnfinished,
  kMixed,        // parts of a store come from different checkpoints
  kUnlisted,     // a checksum table lacks the file
  kDiffers,      // from what the source gives
  kOtherSource,  // the source is not what the artifact was made from
  kLargeError,   // for its type, in another tool's artifact
  kUnchecked,    // nothing gives what it should be compared with
};

std::string_view name_of(ProblemKind kind);

struct Problem {
  ProblemKind kind;
  std::string path;
  std::string message;  // the whole line, starting with the path
  std::string tensor;   // these two where one is to blame
  std::string key;
};

// With `cause` after the path.
Problem problem_with(ProblemKind kind, const std::string& path, std::string_view cause);
// With the tensor's or the key's name between them.
Problem tensor_problem(ProblemKind kind, const std::string& path, std::string_view tensor,
                       std::string_view cause);
Problem key_problem(ProblemKind kind, const std::string& path, std::string_view key,
                    std::string_view cause);
Problem missing_tensor(const std::string& path, std::string_view tensor);
Problem stray_tensor(const std::string& path, std::string_view tensor);

struct Verdict {
  // What the files were compared with: "manifest", "geometry", "headers", "download" or "source".
  std::string_view basis;
  uint64_t file_count = 0;
  uint64_t size_bytes = 0;
  bool has_read_contents = false;
  // With the source: of pieces, or for another tool's artifact of runs of rows.
  uint64_t compared_count = 0;
  uint64_t comparable_count = 0;
  bool lacks_source = false;     // some is consumed or damaged, so checksums have to serve
  std::string download_command;  // for the files of a download that are bad
  std::vector<Problem> problems;
  std::vector<Problem> repaired;
  std::vector<std::string> warnings;  // about what may be as it was meant, or is only badly kept
  std::vector<std::string> notes;
};

struct VerifyOptions {
  bool checksums = false;
  std::string manifest;                    // empty for the usual place
  std::optional<ExpertGeometry> geometry;  // of a folder of experts, used instead of a manifest
  // Folders of experts: beside the one that is named, or in place of a spine's or a store's.
  std::vector<std::string> homes;
  std::string crc_table;      // to compare the experts with
  std::string new_crc_table;  // to write, if nothing is wrong
  std::string source;         // to compare the contents with
  std::string imatrix;        // if it is not where the manifest suggests
  size_t sample = 0;          // compare only so many pieces; 0 for all
  bool repairs = false;       // with `checksums`, only the pieces that fail those are compared
  // Replace an older table, or repair from a source that the manifest does not vouch for.
  bool force = false;
  size_t threads = 0;  // 0 for every core
  Supervision supervision;

  bool needs_experts() const {
    return geometry || !homes.empty() || !crc_table.empty() || !new_crc_table.empty();
  }
};

// Differences are in the verdict. An error means that there was nothing to judge by.
Verdict verify_artifact(FileSystem& files, const std::string& typed, const VerifyOptions& options);

}  // namespace kconv
