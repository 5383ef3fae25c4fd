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
  kUnfinished
};

std::string_view name_of(ProblemKind kind);

struct Problem {
  ProblemKind kind;
  std::string path;
  std::string message;  // the whole line, starting with the path
  std::string tensor;   // for a bad checksum
};

struct Verdict {
  std::string_view basis;  // what the files were compared with: "manifest", "geometry" or "headers"
  uint64_t file_count = 0;
  uint64_t size_bytes = 0;
  bool has_read_contents = false;
  std::vector<Problem> problems;
  std::vector<std::string> notes;
};

struct VerifyOptions {
  bool checksums = false;
  std::string manifest;                    // empty for the usual place
  std::optional<ExpertGeometry> geometry;  // of a folder of experts, used instead of a manifest
  size_t threads = 0;                      // 0 for every core
  Supervision supervision;
};

// Differences are in the verdict. An error means that there was nothing to judge by.
Verdict verify_artifact(FileSystem& files, const std::string& typed, const VerifyOptions& options);

}  // namespace kconv
