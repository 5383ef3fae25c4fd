#include "convert/piece_check.h"

#include <algorithm>

#include "convert/plan.h"
#include "formats/io/path.h"
#include "formats/io/stream_buffer.h"

namespace kconv {
namespace {

// Pieces are gathered for this many tasks at a time, so that memory does not follow the model.
constexpr size_t kTasksPerRound = 1024;

// Consecutive pieces of one file, read in one transfer.
struct PieceTask {
  std::vector<ManifestPiece> pieces;
  std::vector<bool> is_wrong;

  uint64_t start() const { return pieces.front().offset_bytes; }
  uint64_t end() const { return pieces.back().offset_bytes + pieces.back().size_bytes; }
};

class PieceChecker {
 public:
  PieceChecker(FileSystem& files, const std::string& root, const ManifestHead& head, size_t lanes,
               const Supervision& supervision, uint64_t total_bytes, const DamageReport& report)
      : files_(files),
        root_(root),
        head_(head),
        supervision_(supervision),
        total_bytes_(total_bytes),
        report_(report),
        buffers_(lanes) {}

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
    for (const PieceTask& task : tasks_) {
      for (size_t i = 0; i < task.pieces.size(); ++i) {
        if (task.is_wrong[i]) report_(path_of(task.pieces[i]), task.pieces[i]);
      }
    }
    tasks_.clear();
  }

 private:
  std::string path_of(const ManifestPiece& piece) const {
    return join_path(root_, head_.files[piece.file].path);
  }

  void check(PieceTask& task, std::unique_ptr<StreamBuffer>& buffer) {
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
  const DamageReport& report_;
  std::vector<std::unique_ptr<StreamBuffer>> buffers_;
  std::vector<PieceTask> tasks_;
  std::atomic<uint64_t> done_bytes_ = 0;
};

}  // namespace

void find_damaged_pieces(FileSystem& files, const std::string& root, const ManifestHead& head,
                         ManifestReader& manifest, const std::vector<bool>& readable, size_t lanes,
                         const Supervision& supervision, const DamageReport& report) {
  uint64_t total_bytes = 0;
  for (size_t i = 0; i < head.files.size(); ++i) {
    total_bytes += readable[i] ? head.files[i].size_bytes - head.files[i].hole_bytes : 0;
  }
  PieceChecker checker(files, root, head, lanes, supervision, total_bytes, report);
  manifest.for_each_piece([&](const ManifestPiece& piece) {
    if (readable[piece.file]) checker.add(piece);
  });
  checker.flush();
}

}  // namespace kconv
