// Makes the bytes of a plan's pieces, in buffers of a fixed size.
#pragma once

#include "convert/executor/budget.h"
#include "convert/executor/source_buffer.h"
#include "convert/executor/zero_watch.h"
#include "convert/reuse.h"

namespace kconv {

// Consecutive pieces of one file, which fit a PieceMaker's buffers together.
struct PieceRun {
  uint32_t first;
  uint32_t count;

  std::span<const Piece> pieces(const Plan& plan) const {
    return std::span(plan.pieces).subspan(first, count);
  }
};

// Covers the file's pieces that are wanted, with at most `most_pieces` in a run.
std::vector<PieceRun> cut_runs(const Plan& plan, const Budget& budget, const PlannedFile& file,
                               const std::function<bool(uint32_t)>& is_wanted,
                               size_t most_pieces = SIZE_MAX);

// How many of the pool's places to keep for the lanes themselves.
size_t places_for_lanes(const Plan& plan, const Budget& budget);

// One for each lane. What it is given must outlive it.
class PieceMaker {
 public:
  // `zeros` may be null.
  PieceMaker(const Plan& plan, const Budget& budget, ComputePool& pool,
             const Supervision& supervision, const ZeroWatch* zeros = nullptr);

  // The results last until the next call.
  Bytes make(const PieceRun& run) {
    load(run);
    return make_loaded();
  }
  // The same in two steps.
  const SourceBuffer& load(const PieceRun& run);
  Bytes make_loaded();
  // In place of the second: refuses whatever values that would, and encodes nothing.
  void check_loaded() const;
  std::span<const PieceDigest> digests() const { return digests_; }
  // Of everything that it has made.
  uint64_t reused_bytes() const { return reused_bytes_; }

 private:
  struct Chunk {
    Tile tile;
    MutableBytes out;
  };

  MutableBytes output_of(const Piece& piece) const;
  const Reuse::OldPiece* copy_old(const Piece& piece) const;
  void read();
  void check(size_t index) const;
  PieceDigest finish(size_t index);
  PieceDigest fill(const Piece& piece, std::span<const Extent> reads) const;
  Distortion encode(const Section& section, std::span<const Chunk> chunks) const;
  Distortion encode_bands(const Section& section, const Tile& rows, MutableBytes out) const;
  Distortion encode_tile(const Section& section, const Chunk& chunk,
                         const Compensation* compensation) const;
  PieceDigest pass_through(const Section& section, std::span<const Chunk> chunks, Bytes padding,
                           SourceHasher& source) const;

  const Plan& plan_;
  const Supervision& supervision_;
  ComputePool& pool_;
  const ZeroWatch* zeros_;
  SourceBuffer source_;
  StreamBuffer output_;
  std::atomic<uint64_t> reused_bytes_ = 0;

  // Of the run under way.
  std::span<const Piece> pieces_;
  MutableBytes bytes_;
  std::vector<const Reuse::OldPiece*> copied_;
  std::vector<std::vector<Extent>> reads_;
  std::vector<PieceDigest> digests_;
};

}  // namespace kconv
