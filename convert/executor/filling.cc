#include "convert/executor/filling.h"

#include <algorithm>

#include "convert/executor/source_buffer.h"
#include "convert/graph/scratch.h"
#include "quant/uncached_copy.h"

namespace kconv {
namespace {

// As F32 this is 256 KiB, which stays in a core's own cache between decoding and encoding.
constexpr uint64_t kChunkWeights = 64 * kKiB;

using SourcePosition = std::pair<uint32_t, uint64_t>;  // input file and offset

// Whether a section's time goes on arithmetic, rather than on moving bytes.
bool is_computed(const Plan& plan, const Section& section) {
  return section.is_encoded() || (plan.measures_error && !section.is_lossless());
}

// Consecutive pieces of one file, which are written in one transfer.
struct Batch {
  // What is to be made. A file and its copies have the same sections.
  struct Work {
    SourcePosition file_position;
    uint32_t first_section;
    SourcePosition position;
    uint32_t pieces_before;  // in the file
    uint32_t piece_count;

    auto operator<=>(const Work&) const = default;
  };

  Work work;
  uint32_t file;

  auto operator<=>(const Batch&) const = default;
};

void add_batches(const JobContext& job, const JobState& state, uint32_t index,
                 std::vector<Batch>& batches) {
  constexpr SourcePosition kNowhere{UINT32_MAX, 0};
  const PlannedFile& file = job.plan.files[index];
  const size_t first = batches.size();
  uint64_t source_bytes = 0;
  uint64_t output_bytes = 0;
  // Low-bit types fit many weights in the buffers, and a batch is what a kill can lose.
  uint64_t encoded_weights = 0;
  SourcePosition earliest = kNowhere;
  for (uint32_t i = file.first_piece; i < file.end_piece; ++i) {
    if (state.digests[i]) continue;
    const Piece& piece = job.plan.pieces[i];
    const std::vector<Extent> reads = loads_of(job.plan, piece);
    const uint64_t footprint = SourceBuffer::footprint_bytes(reads);
    const uint64_t weights =
        job.plan.sections[piece.section].is_encoded() ? piece.tile.weights() : 0;
    encoded_weights += weights;
    source_bytes += footprint;
    output_bytes += piece.size_bytes;
    if (batches.size() == first || state.digests[i - 1] || source_bytes > job.budget.source_bytes ||
        output_bytes > job.budget.output_bytes || encoded_weights > kPieceWeights) {
      batches.push_back({{kNowhere, file.first_section, kNowhere, i - file.first_piece, 0}, index});
      source_bytes = footprint;
      output_bytes = piece.size_bytes;
      encoded_weights = weights;
    }
    Batch::Work& work = batches.back().work;
    ++work.piece_count;
    if (work.position == kNowhere && !reads.empty()) {
      const InputFile& input = *reads.front().input;
      work.position = {input.index, input.place_bytes + reads.front().offset_bytes};
      earliest = std::min(earliest, work.position);
    }
  }
  for (Batch& batch : std::span(batches).subspan(first)) batch.work.file_position = earliest;
}

// In the source's order, but a file at a time, so that few are open and each is published early.
std::vector<Batch> make_batches(const JobContext& job, const JobState& state) {
  std::vector<Batch> batches;
  for (uint32_t file = 0; file < job.plan.files.size(); ++file) {
    if (job.plan.files[file].is_selected) add_batches(job, state, file, batches);
  }
  std::sort(batches.begin(), batches.end());
  return batches;
}

std::vector<std::span<const Batch>> group_by_work(std::span<const Batch> batches) {
  std::vector<std::span<const Batch>> groups;
  for (size_t first = 0, end = 0; first < batches.size(); first = end) {
    while (end < batches.size() && batches[end].work == batches[first].work) ++end;
    groups.push_back(batches.subspan(first, end - first));
  }
  return groups;
}

// Lanes that only move bytes each take a place in the pool, and worker threads would spin beside
// them. But a lane never helps with another's batch, so encoding needs the workers: without them
// the last batches, and any that follow a wait for the disk, would each run on one core.
size_t places_for_lanes(const JobContext& job) {
  uint64_t computed_weights = 0;
  uint64_t all_weights = 0;
  for (const Section& section : job.plan.sections) {
    const uint64_t weights = element_count(section.tensor->shape());
    all_weights += weights;
    // A cast between floats is as quick as a copy.
    if (section.is_encoded() && !section.codec->is_float()) computed_weights += weights;
  }
  return 4 * computed_weights > all_weights ? 1 : job.budget.lanes / 2;
}

class Lane {
 public:
  Lane(const JobContext& job, ComputePool& pool)
      : plan_(job.plan),
        supervision_(job.options.supervision),
        pool_(pool),
        source_(job.budget.source_bytes),
        output_(job.budget.output_bytes + kStreamAlignment) {}

  // The batches all have the same work. Returns the bytes written.
  uint64_t carry(std::span<const Batch> batches, OutputSet& outputs) {
    const Batch::Work& work = batches.front().work;
    pieces_ = plan_.pieces_of(plan_.files[batches.front().file])
                  .subspan(work.pieces_before, work.piece_count);
    const uint64_t start = pieces_.front().offset_bytes;
    bytes_ = output_.for_transfer(start,
                                  pieces_.back().offset_bytes + pieces_.back().size_bytes - start);
    read();
    digests_.assign(pieces_.size(), {});
    pool_.run(pieces_.size(), [&](size_t i) { digests_[i] = fill(pieces_[i], reads_[i]); });
    for (const Batch& batch : batches) {
      outputs.write(batch.file, plan_.files[batch.file].first_piece + work.pieces_before, bytes_,
                    digests_);
    }
    return batches.size() * bytes_.size();
  }

 private:
  struct Chunk {
    Tile tile;
    MutableBytes out;
  };

  MutableBytes output_of(const Piece& piece) const {
    return bytes_.subspan(piece.offset_bytes - pieces_.front().offset_bytes, piece.size_bytes);
  }

  void read() {
    reads_.clear();
    std::vector<Extent> all;
    for (const Piece& piece : pieces_) {
      const std::vector<Extent>& reads = reads_.emplace_back(reads_of(plan_, piece));
      all.insert(all.end(), reads.begin(), reads.end());
      if (const auto& importance = plan_.sections[piece.section].importance) {
        importance->list_reads(piece.tile, all);
      }
    }
    source_.load(std::move(all));
  }

  PieceDigest fill(const Piece& piece, std::span<const Extent> reads) const {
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
    const Distortion distortion = encode(section, chunks);
    return {hash_of(output_of(piece)), source.finish(), 0, distortion};
  }

  // Encoding is bound by arithmetic, so every core takes part.
  Distortion encode(const Section& section, std::span<const Chunk> chunks) const {
    const bool is_measured = plan_.measures_error && !section.is_lossless();
    std::vector<Distortion> distortions(chunks.size());
    pool_.run(chunks.size(), [&](size_t i) {
      // The batches that wait in other lanes can be seconds of work.
      supervision_.check();
      const Tile& tile = chunks[i].tile;
      const Scratch importance(section.importance ? tile.column_count : 0);
      if (section.importance) section.importance->read(tile, source_, importance.floats());
      ReadContext context{source_};
      read_as(*section.tensor, tile, *section.codec, context, chunks[i].out, importance.floats(),
              is_measured ? &distortions[i] : nullptr);
    });
    Distortion total;
    for (const Distortion& distortion : distortions) total += distortion;
    return total;
  }

  // Copying, unpacking and repacking are bound by memory. So each chunk enters the cache once, is
  // hashed, converted and hashed again there, and leaves it for good.
  PieceDigest pass_through(const Section& section, std::span<const Chunk> chunks, Bytes padding,
                           SourceHasher& source) const {
    const bool is_copy = section.tensor->is_stored_as(*section.codec) && padding.empty();
    // Floats are checked as they are read, but plain bytes need no reading.
    const bool is_verbatim = is_copy && *section.codec == kRawBytes;
    ReadContext context{source_};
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

  const Plan& plan_;
  const Supervision& supervision_;
  ComputePool& pool_;
  SourceBuffer source_;
  StreamBuffer output_;

  // Of the batch under way.
  std::span<const Piece> pieces_;
  MutableBytes bytes_;
  std::vector<std::vector<Extent>> reads_;
  std::vector<PieceDigest> digests_;
};

}  // namespace

void fill_pieces(const JobContext& job, const JobState& state, OutputSet& outputs) {
  using Clock = std::chrono::steady_clock;
  const std::vector<Batch> batches = make_batches(job, state);
  const std::vector<std::span<const Batch>> groups = group_by_work(batches);
  const uint64_t total_bytes = selected_bytes(job.plan);
  std::atomic<uint64_t> done_bytes = finished_bytes(job.plan, state);
  ComputePool pool(job.budget.threads, places_for_lanes(job));
  std::vector<std::unique_ptr<Lane>> lanes(job.budget.lanes);

  const auto carry = [&](size_t lane, size_t group) {
    if (!lanes[lane]) lanes[lane] = std::make_unique<Lane>(job, pool);
    done_bytes += lanes[lane]->carry(groups[group], outputs);
  };
  Clock::time_point last_commit = Clock::now();
  const auto tick = [&] {
    job.options.supervision.report({"writing", done_bytes, total_bytes});
    if (Clock::now() - last_commit < job.options.commit_interval) return;
    last_commit = Clock::now();
    outputs.commit();
  };

  job.options.supervision.report({"writing", done_bytes, total_bytes});
  try {
    run_lanes(lanes.size(), groups.size(), job.options.supervision, carry, tick);
  } catch (...) {
    // Keep what was finished. If that fails too, the first failure is the one to report.
    const std::exception_ptr first = std::current_exception();
    try {
      outputs.commit();
    } catch (...) {
      std::rethrow_exception(first);
    }
    throw;
  }
  outputs.commit();
}

}  // namespace kconv
