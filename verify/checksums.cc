#include "verify/checksums.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/piece_check.h"
#include "formats/io/path.h"
#include "formats/io/stream_buffer.h"

namespace kconv {

size_t checking_lanes(const VerifyOptions& options) {
  return std::clamp<size_t>(resolve_threads(options.threads), 4, 16);
}

void report_bad_piece(const std::string& path, const ManifestPiece& piece,
                      std::vector<Problem>& problems) {
  const bool is_tensor = !piece.type.empty();
  const std::string tensor = is_tensor ? piece.tensor : "";
  if (!problems.empty() && problems.back().path == path && problems.back().tensor == tensor) return;
  const std::string what = is_tensor ? fmt::format("tensor \"{}\"", tensor) : "its " + piece.tensor;
  problems.push_back(
      problem_with(ProblemKind::kBadChecksum, path,
                   fmt::format("wrong checksum for {}, first in bytes {} to {}", what,
                               piece.offset_bytes, piece.offset_bytes + piece.size_bytes)));
  problems.back().tensor = tensor;
}

std::vector<uint64_t> find_data_in_hole(const File& file, uint64_t start,
                                        const Supervision& supervision) {
  std::vector<uint64_t> found;
  const uint64_t end = file.status().size_bytes;
  const StreamBuffer buffer(kHoleStepBytes + kStreamAlignment);
  for (uint64_t at = file.skip_hole(start); at < end; at = file.skip_hole(at + kHoleStepBytes)) {
    supervision.check();
    const MutableBytes bytes = buffer.for_transfer(at, std::min(kHoleStepBytes, end - at));
    file.stream_in(at, bytes);
    if (bytes[0] != 0 || std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) != 0) {
      found.push_back(at);
    }
  }
  return found;
}

Problem data_in_hole(const std::string& path, uint64_t offset) {
  return problem_with(ProblemKind::kBadChecksum, path,
                      fmt::format("has data in its hole, first after byte {}", offset));
}

void check_checksums(FileSystem& files, const std::string& root, const ManifestHead& head,
                     ManifestReader& manifest, const std::vector<bool>& readable,
                     const VerifyOptions& options, Verdict& verdict) {
  find_damaged_pieces(files, root, head, manifest, readable, checking_lanes(options),
                      options.supervision,
                      [&](const std::string& path, const ManifestPiece& piece) {
                        report_bad_piece(path, piece, verdict.problems);
                      });
  for (size_t i = 0; i < head.files.size(); ++i) {
    const ManifestFile& file = head.files[i];
    if (!readable[i] || file.hole_bytes == 0) continue;
    const std::string path = join_path(root, file.path);
    const std::vector<uint64_t> found = find_data_in_hole(
        *files.open(path, Access::kRead), file.size_bytes - file.hole_bytes, options.supervision);
    if (!found.empty()) verdict.problems.push_back(data_in_hole(path, found.front()));
  }
  verdict.has_read_contents = true;
}

}  // namespace kconv
