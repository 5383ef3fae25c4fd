#include "verify/checksums.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/plan.h"
#include "formats/io/path.h"
#include "formats/io/stream_buffer.h"

namespace kconv {
namespace {

// Pieces are gathered for this many tasks at a time, so that memory does not follow the model.
constexpr size_t kTasksPerRound = 1024;

// Consecutive pieces of one file, read in one transfer.
struct Task {
  std::vector<ManifestPiece> pieces;
  std::vector<bool> is_wrong;

  uint64_t start() const { return pieces.front().offset_bytes; }
  uint64_t end() const { return pieces.back().offset_bytes + pieces.back().size_bytes; }
};

class Checker {
 public:
  Checker(FileSystem& files, const std::string& root, const ManifestHead& head,
          const VerifyOptions& options, uint64_t total_bytes, Verdict& verdict)
      : files_(files),
        root_(root),
        head_(head),
        supervision_(options.supervision),
        total_bytes_(total_bytes),
        verdict_(verdict),
        buffers_(checking_lanes(options)) {}

  void add(const ManifestPiece& piece) {
    const bool joins =
        !tasks_.empty() && tasks_.back().pieces.back().file == piece.file &&
        tasks_.back().end() == piece.offset_bytes &&
        tasks_.back().end() + piece.size_bytes - tasks_.back().start() <= kPieceBytes;
    if (!joins && tasks_.size() == kTasksPerRound) flush();
    (joins ? tasks_.back() : tasks_.emplace_back()).pieces.push_back(piece);
  }

  void flush() {
    run_lanes(
        buffers_.size(), tasks_.size(), supervision_,
        [&](size_t lane, size_t task) { check(tasks_[task], buffers_[lane]); },
        [&] { supervision_.report({"checking", done_bytes_, total_bytes_}); });
    for (const Task& task : tasks_) {
      for (size_t i = 0; i < task.pieces.size(); ++i) {
        if (task.is_wrong[i]) {
          report_bad_piece(path_of(task.pieces[i]), task.pieces[i], verdict_.problems);
        }
      }
    }
    tasks_.clear();
  }

 private:
  std::string path_of(const ManifestPiece& piece) const {
    return join_path(root_, head_.files[piece.file].path);
  }

  void check(Task& task, std::unique_ptr<StreamBuffer>& buffer) {
    const uint64_t size = task.end() - task.start();
    if (!buffer || buffer->bytes().size() < size + kStreamAlignment) {
      buffer = std::make_unique<StreamBuffer>(std::max(size, kPieceBytes) + kStreamAlignment);
    }
    const MutableBytes bytes = buffer->for_transfer(task.start(), size);
    files_.open(path_of(task.pieces.front()), Access::kRead)->stream_in(task.start(), bytes);
    for (const ManifestPiece& piece : task.pieces) {
      const Bytes own = bytes.subspan(piece.offset_bytes - task.start(), piece.size_bytes);
      task.is_wrong.push_back(hash_of(own) != piece.digest.output);
    }
    done_bytes_ += size;
  }

  FileSystem& files_;
  const std::string& root_;
  const ManifestHead& head_;
  const Supervision& supervision_;
  uint64_t total_bytes_;
  Verdict& verdict_;
  std::vector<std::unique_ptr<StreamBuffer>> buffers_;
  std::vector<Task> tasks_;
  std::atomic<uint64_t> done_bytes_ = 0;
};

}  // namespace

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
  uint64_t total_bytes = 0;
  for (size_t i = 0; i < head.files.size(); ++i) {
    total_bytes += readable[i] ? head.files[i].size_bytes - head.files[i].hole_bytes : 0;
  }
  Checker checker(files, root, head, options, total_bytes, verdict);
  manifest.for_each_piece([&](const ManifestPiece& piece) {
    if (readable[piece.file]) checker.add(piece);
  });
  checker.flush();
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
