#include "convert/executor/piece_maker.h"

#include <algorithm>

#include "convert/graph/scratch.h"
#include "quant/uncached_copy.h"

namespace kconv {
namespace {

// As F32 this is 256 KiB, which stays in a core's own cache between decoding and encoding.
constexpr uint64_t kChunkWeights = 64 * kKiB;

// Whether a section's time goes on arithmetic, rather than on moving bytes.
bool is_computed(const Plan& plan, const Section& section) {
  return section.is_encoded() || (plan.measures_error && !section.is_lossless());
}

Distortion sum_of(std::span<const Distortion> distortions) {
  Distortion total;
  for (const Distortion& distortion : distortions) total += distortion;
  return total;
}

}  // namespace

std::vector<PieceRun> cut_runs(const Plan& plan, const Budget& budget, const PlannedFile& file,
                               const std::function<bool(uint32_t)>& is_wanted, size_t most_pieces) {
  std::vector<PieceRun> runs;
  uint64_t source_bytes = 0;
  uint64_t output_bytes = 0;
  // Low-bit types fit many weights in the buffers, and a run is what a kill can lose.
  uint64_t encoded_weights = 0;
  for (uint32_t i = file.first_piece; i < file.end_piece; ++i) {
    if (!is_wanted(i)) continue;
    const Piece& piece = plan.pieces[i];
    const uint64_t footprint = SourceBuffer::footprint_bytes(loads_of(plan, piece));
    const uint64_t weights = plan.sections[piece.section].is_encoded() ? piece.tile.weights() : 0;
    encoded_weights += weights;
    source_bytes += footprint;
    output_bytes += piece.size_bytes;
    if (runs.empty() || runs.back().first + runs.back().count != i ||
        runs.back().count == most_pieces || source_bytes > budget.source_bytes ||
        output_bytes > budget.output_bytes || encoded_weights > kPieceWeights) {
      runs.push_back({i, 0});
      source_bytes = footprint;
      output_bytes = piece.size_bytes;
      encoded_weights = weights;
    }
    ++runs.back().count;
  }
  return runs;
}

// Lanes that only move bytes each take a place in the pool, and worker threads would spin beside
// them. But a lane never helps with another's batch, so encoding needs the workers: without them
// the last batches, and any that follow a wait for the disk, would each run on one core.
size_t places_for_lanes(const Plan& plan, const Budget& budget) {
  uint64_t computed_weights = 0;
  uint64_t all_weights = 0;
  for (const Section& section : plan.sections) {
    const uint64_t weights = element_count(section.tensor->shape());
    all_weights += weights;
    // A cast between floats is as quick as a copy.
    if (section.is_encoded() && !section.codec->is_float()) computed_weights += weights;
  }
  return 4 * computed_weights > all_weights ? 1 : budget.lanes / 2;
}

PieceMaker::PieceMaker(const Plan& plan, const Budget& budget, ComputePool& pool,
                       const Supervision& supervision, const ZeroWatch* zeros)
    : plan_(plan),
      supervision_(supervision),
      pool_(pool),
      zeros_(zeros),
      source_(budget.source_bytes),
      output_(budget.output_bytes + kStreamAlignment) {}

const SourceBuffer& PieceMaker::load(const PieceRun& run) {
  pieces_ = run.pieces(plan_);
  const uint64_t start = pieces_.front().offset_bytes;
  bytes_ =
      output_.for_transfer(start, pieces_.back().offset_bytes + pieces_.back().size_bytes - start);
  read();
  return source_;
}

void PieceMaker::check_loaded() const {
  pool_.run(pieces_.size(), [&](size_t i) { check(i); });
}

void PieceMaker::check(size_t index) const {
  const Piece& piece = pieces_[index];
  const Section& section = plan_.sections[piece.section];
  if (zeros_ != nullptr) zeros_->scan(source_, reads_[index]);
  if (reads_[index].empty() || section.tensor->is_stored_as(kRawBytes)) return;
  Codec idle = *section.codec;
  idle.encoder = [](const Rows&, MutableBytes) {};
  const bool is_measured = is_computed(plan_, section) && !section.is_encoded();
  const Scratch space(divide_up(idle.bytes_for(kChunkWeights), sizeof(float)));
  ReadContext context{.source = source_, .rounds_to_zero = plan_.rounds_to_zero};
  Distortion distortion;
  for (const Tile& tile : cut_tile(piece.tile, kChunkWeights)) {
    supervision_.check();
    read_as(*section.tensor, tile, idle, context,
            space.bytes().first(idle.bytes_for(tile.weights())), {},
            is_measured ? &distortion : nullptr);
  }
}

Bytes PieceMaker::make_loaded() {
  digests_.assign(pieces_.size(), {});
  pool_.run(pieces_.size(), [&](size_t i) { digests_[i] = finish(i); });
  return bytes_;
}

MutableBytes PieceMaker::output_of(const Piece& piece) const {
  return bytes_.subspan(piece.offset_bytes - pieces_.front().offset_bytes, piece.size_bytes);
}

// Null unless the old bytes are now in their place, and undamaged.
const Reuse::OldPiece* PieceMaker::copy_old(const Piece& piece) const {
  const Reuse::OldPiece* old =
      plan_.reuse ? plan_.reuse->find(&piece - plan_.pieces.data()) : nullptr;
  if (old == nullptr) return nullptr;
  old->data.input->file->stream_in(old->data.offset_bytes, output_of(piece));
  return hash_of(output_of(piece)) == old->digest.output ? old : nullptr;
}

void PieceMaker::read() {
  reads_.clear();
  copied_.clear();
  std::vector<Extent> all;
  for (const Piece& piece : pieces_) {
    const Reuse::OldPiece* old = copied_.emplace_back(copy_old(piece));
    std::vector<Extent>& reads = reads_.emplace_back();
    if (old != nullptr && old->has_same_source) continue;
    reads = reads_of(plan_, piece);
    all.insert(all.end(), reads.begin(), reads.end());
    if (const auto& importance = plan_.sections[piece.section].importance) {
      importance->list_reads(piece.tile, all);
    }
  }
  source_.load(std::move(all));
}

PieceDigest PieceMaker::finish(size_t index) {
  const std::vector<Extent>& reads = reads_[index];
  if (zeros_ != nullptr) zeros_->scan(source_, reads);
  const Reuse::OldPiece* old = copied_[index];
  if (old == nullptr ||
      !(old->has_same_source || SourceHasher(source_, reads).finish() == old->digest.source)) {
    return fill(pieces_[index], reads);
  }
  reused_bytes_ += pieces_[index].size_bytes;
  return old->digest;
}

PieceDigest PieceMaker::fill(const Piece& piece, std::span<const Extent> reads) const {
  const Section& section = plan_.sections[piece.section];
  std::vector<Chunk> chunks;
  MutableBytes rest = output_of(piece);
  for (const Tile& tile : cut_tile(piece.tile, kChunkWeights)) {
    chunks.push_back({tile, rest.first(section.codec->bytes_for(tile.weights()))});
    rest = rest.subspan(chunks.back().out.size());
  }
  std::fill(rest.begin(), rest.end(), 0);
  SourceHasher source(source_, reads);
  if (!is_computed(plan_, section)) return pass_through(section, chunks, rest, source);
  const Distortion distortion = section.covariance
                                    ? encode_bands(section, piece.tile, output_of(piece))
                                    : encode(section, chunks);
  return {hash_of(output_of(piece)), source.finish(), 0, distortion};
}

Distortion PieceMaker::encode_tile(const Section& section, const Chunk& chunk,
                                   const Compensation* compensation) const {
  // The batches that wait in other lanes can be seconds of work.
  supervision_.check();
  const Scratch importance(section.importance ? chunk.tile.column_count : 0);
  if (section.importance) section.importance->read(chunk.tile, source_, importance.floats());
  ReadContext context{.source = source_, .rounds_to_zero = plan_.rounds_to_zero};
  Distortion distortion;
  read_as(*section.tensor, chunk.tile, *section.codec, context, chunk.out, importance.floats(),
          plan_.measures_error && !section.is_lossless() ? &distortion : nullptr, compensation);
  return distortion;
}

// Encoding is bound by arithmetic, so every core takes part.
Distortion PieceMaker::encode(const Section& section, std::span<const Chunk> chunks) const {
  std::vector<Distortion> distortions(chunks.size());
  pool_.run(chunks.size(),
            [&](size_t i) { distortions[i] = encode_tile(section, chunks[i], nullptr); });
  return sum_of(distortions);
}

// A band at a time, so that its triangle stays in the cache for all the rows.
Distortion PieceMaker::encode_bands(const Section& section, const Tile& rows,
                                    MutableBytes out) const {
  const Codec& codec = *section.codec;
  const Bands& bands = section.covariance->bands();
  const uint64_t matrix = rows.first_row / section.importance->matrix_rows();
  const uint64_t step = round_down(kChunkWeights / bands.band_columns, kRowsAtOnce);
  const uint64_t steps = divide_up(rows.row_count, step);
  std::vector<Distortion> distortions(bands.count() * steps);
  pool_.run(distortions.size(), [&](size_t i) {
    const uint64_t band = i / steps;
    const uint64_t skipped = i % steps * step;
    const Tile tile{rows.first_row + skipped, std::min(step, rows.row_count - skipped),
                    bands.first_column(band), bands.width(band)};
    const uint64_t row_bytes = codec.bytes_for(tile.column_count);
    const Scratch space(divide_up(tile.row_count * row_bytes, sizeof(float)));
    const MutableBytes staged = space.bytes().first(tile.row_count * row_bytes);
    distortions[i] =
        encode_tile(section, {tile, staged}, section.covariance->band(matrix, band).get());
    for (uint64_t row = 0; row < tile.row_count; ++row) {
      std::copy_n(&staged[row * row_bytes], row_bytes,
                  &out[codec.bytes_for((skipped + row) * bands.columns + tile.first_column)]);
    }
  });
  return sum_of(distortions);
}

// Copying, unpacking and repacking are bound by memory. So each chunk enters the cache once, is
// hashed, converted and hashed again there, and leaves it for good.
PieceDigest PieceMaker::pass_through(const Section& section, std::span<const Chunk> chunks,
                                     Bytes padding, SourceHasher& source) const {
  const bool is_copy = section.tensor->is_stored_as(*section.codec) && padding.empty();
  // Floats are checked as they are read, but plain bytes need no reading.
  const bool is_verbatim = is_copy && *section.codec == kRawBytes;
  ReadContext context{.source = source_, .rounds_to_zero = plan_.rounds_to_zero};
  Hasher output;
  const Scratch space(divide_up(section.codec->bytes_for(kChunkWeights), sizeof(float)));
  std::vector<Extent> reads;
  for (const Chunk& chunk : chunks) {
    reads.clear();
    section.tensor->list_reads(chunk.tile, reads);
    if (!is_copy && !reads.empty()) source.advance_through(reads.front());
    const MutableBytes staged = space.bytes().first(chunk.out.size());
    if (!is_verbatim) read_as(*section.tensor, chunk.tile, *section.codec, context, staged);
    const Bytes made = is_verbatim ? source_.view(reads.front()) : staged;
    output.add(made);
    copy_uncached(made, chunk.out);
  }
  output.add(padding);
  return {output.result(), is_copy ? output.result() : source.finish(), context.inexact_scales};
}

}  // namespace kconv
