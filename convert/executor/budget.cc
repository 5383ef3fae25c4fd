#include "convert/executor/budget.h"

#include <algorithm>

#include "convert/executor/download_check.h"
#include "convert/executor/source_buffer.h"
#include "convert/lanes.h"
#include "convert/planning.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Scratch tiles, stack and allocator arena.
constexpr uint64_t kThreadBytes = 2 * kMiB;
// Code not yet run, and the buffers of the journal and manifest.
constexpr uint64_t kFixedBytes = 8 * kMiB;
// A digest and a batch for each piece; a state, and paths in the journal and manifest, for each
// file.
constexpr uint64_t kBytesPerPiece = 144;
constexpr uint64_t kBytesPerFile = 512;
// For checking a download: the order of its reads, and about a dozen batches that come too early.
constexpr uint64_t kHashingBytesPerPiece = 96;
constexpr uint64_t kUsefulHeldBytes = 96 * kMiB;
// The same job holds a little more or less from run to run, and the minimum named must work.
constexpr uint64_t kMarginBytes = 2 * kMiB;

// Enough to keep several transfers in flight while every thread has work. In memory a transfer is
// itself work for a core, and more lanes than cores took half as long again (tmpfs, two Zen 5
// cores). Sixteen keep any disk busy, but only a lane reads, hashes and writes, so many threads
// with a fast encoder need more.
size_t useful_lanes(FileSystem& files, const Plan& plan, size_t threads) {
  const bool waits = !files.is_in_memory(plan.source.folder()) ||
                     !files.is_in_memory(nearest_existing(files, plan.root()));
  return std::min<size_t>(waits ? threads + 4 : threads, std::max<size_t>(16, threads / 2));
}

// Planning would hold more under a higher limit, and the minimum that is named must allow for that.
uint64_t with_room_to_plan(uint64_t needed_bytes, const JobOptions& options) {
  const auto held = [&](uint64_t limit) {
    return Planning{options.threads, std::max(limit, options.max_memory_bytes)}.most_held_bytes();
  };
  uint64_t limit = needed_bytes;
  while (limit < needed_bytes + held(limit) - held(0)) limit += kMiB;
  return limit;
}

}  // namespace

uint64_t fixed_memory_bytes(std::span<const Plan> plans) {
  uint64_t bytes = peak_resident_bytes() + kFixedBytes;
  for (const Plan& plan : plans) {
    bytes += plan.pieces.size() * kBytesPerPiece + plan.files.size() * kBytesPerFile;
  }
  return bytes;
}

Budget divide_memory(FileSystem& files, const Plan& plan, const JobOptions& options,
                     uint64_t fixed_bytes, bool checks_download) {
  if (checks_download) {
    fixed_bytes += DownloadCheck::kBufferBytes + plan.pieces.size() * kHashingBytesPerPiece;
  }
  const uint64_t max_memory_bytes = options.max_memory_bytes;
  Budget budget{.source_bytes = kPieceBytes, .output_bytes = kPieceBytes};
  for (const Piece& piece : plan.pieces) {
    budget.source_bytes =
        std::max(budget.source_bytes, SourceBuffer::footprint_bytes(loads_of(plan, piece)));
    budget.output_bytes = std::max<uint64_t>(budget.output_bytes, piece.size_bytes);
  }
  const Checkpoint* checkpoint = plan.source.checkpoint;
  const uint64_t useful_bands = checkpoint != nullptr ? checkpoint->transposer().useful_bytes() : 0;
  uint64_t lane = budget.source_bytes + budget.output_bytes + kThreadBytes;
  if (useful_bands != 0) {
    lane += Transposer::kThreadBytes;
    fixed_bytes += Transposer::kLeastBytes;
  }
  // Any thread may have to factor a band, and one band is always kept.
  const uint64_t useful_factors = plan.compensations ? plan.compensations->useful_bytes() : 0;
  const uint64_t factoring_bytes = useful_factors != 0 ? kFactoringBytes : 0;
  const uint64_t thread_bytes = kThreadBytes + factoring_bytes;
  fixed_bytes += factoring_bytes * 3 / 2;
  lane += factoring_bytes;
  budget.minimum_bytes = round_up(fixed_bytes + lane + kMarginBytes, kMiB);
  if (plan.forecast || plan.compensations) {
    budget.minimum_bytes = with_room_to_plan(budget.minimum_bytes, options);
  }
  if (max_memory_bytes < fixed_bytes + lane) {
    fail_usage(
        "{}: cannot be written within {} bytes of memory; raise --max-memory to at least {}MiB",
        plan.artifact, max_memory_bytes, budget.minimum_bytes / kMiB);
  }

  uint64_t spare = max_memory_bytes - fixed_bytes - lane;
  if (useful_bands != 0) {
    const uint64_t more = std::min(useful_bands - Transposer::kLeastBytes, spare / 2);
    checkpoint->transposer().set_memory(Transposer::kLeastBytes + more);
    spare -= more;
  }
  if (useful_factors != 0) {
    const uint64_t kept = std::min(useful_factors, spare / 2);
    plan.compensations->set_memory(kept);
    spare -= kept;
  }
  budget.held_bytes = checks_download ? std::min(kUsefulHeldBytes, spare / 4) : 0;
  spare -= budget.held_space_bytes();
  // The first lane computes too. More threads get at most half of what is left, and lanes the rest.
  budget.threads =
      std::min<uint64_t>(resolve_threads(options.threads), 1 + spare / 2 / thread_bytes);
  spare -= (budget.threads - 1) * thread_bytes;
  budget.lanes = std::min<uint64_t>(useful_lanes(files, plan, budget.threads), 1 + spare / lane);
  budget.lanes = std::clamp<uint64_t>(options.max_buffer_bytes / lane, 1, budget.lanes);
  return budget;
}

}  // namespace kconv
