// Judges an artifact without its source.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/executor/lanes.h"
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
  kMixed,     // parts of a store come from different checkpoints
  kUnlisted,  // a checksum table lacks the file
};

std::string_view name_of(ProblemKind kind);

struct Problem {
  ProblemKind kind;
  std::string path;
  std::string message;  // the whole line, starting with the path
  std::string tensor;   // for a bad checksum
};

// With `cause` after the path.
Problem problem_with(ProblemKind kind, const std::string& path, std::string_view cause);

Problem unfinished_job(FileSystem& files, const std::string& artifact, const std::string& manifest);

struct Verdict {
  std::string_view basis;  // what the files were compared with: "manifest", "geometry" or "headers"
  uint64_t file_count = 0;
  uint64_t size_bytes = 0;
  bool has_read_contents = false;
  std::vector<Problem> problems;
  std::vector<std::string> warnings;  // about files that are right, but not as they should be kept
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
  bool force = false;         // replace an older table there
  size_t threads = 0;         // 0 for every core
  Supervision supervision;

  bool needs_experts() const {
    return geometry || !homes.empty() || !crc_table.empty() || !new_crc_table.empty();
  }
};

// Differences are in the verdict. An error means that there was nothing to judge by.
Verdict verify_artifact(FileSystem& files, const std::string& typed, const VerifyOptions& options);

}  // namespace kconv
