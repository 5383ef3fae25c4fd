#include "convert/executor/resident_hash.h"

#include <algorithm>

#include "convert/executor/source_buffer.h"
#include "quant/error.h"

namespace kconv {
namespace {

// The pieces of the spine's tensors. The spine is the plan's first file.
std::vector<uint32_t> tensor_pieces(const Plan& plan) {
  std::vector<uint32_t> pieces;
  for (uint32_t i = 0; i < plan.files.front().end_piece; ++i) {
    if (plan.sections[plan.pieces[i].section].is_tensor) pieces.push_back(i);
  }
  return pieces;
}

Hash hash_of_sources(std::span<const Hash> sources) {
  Hasher hasher;
  for (const Hash& source : sources) {
    hasher.add_field(source.high);
    hasher.add_field(source.low);
  }
  return hasher.result();
}

Hash recorded_resident_hash(const JobContext& job) {
  if (job.options.force || !job.files.status(job.paths.manifest())) return {};
  try {
    const ManifestReader manifest(job.files, job.paths.manifest());
    const ManifestHead& head = manifest.head();
    return head.sources == source_stamps(job.plan) ? head.origin.residents : Hash{};
  } catch (const Error&) {
    return {};  // a link, or a damaged manifest that this job replaces
  }
}

// No hash is taken of bytes that a download's hash may yet show to be damaged.
bool are_checked(const JobContext& job, const JobState& state, const Plan& spine) {
  const std::vector<uint32_t> passed = job.downloads.passed();
  return std::ranges::all_of(inputs_of(spine, spine.pieces), [&](uint32_t input) {
    return !job.downloads.has_hash(input) || state.findings.checked.contains(input) ||
           std::ranges::count(passed, input) != 0;
  });
}

}  // namespace

Hash read_resident_hash(const Plan& spine, size_t lanes, const Supervision& supervision) {
  const std::vector<uint32_t> pieces = tensor_pieces(spine);
  std::vector<Hash> sources(pieces.size());
  std::atomic<uint64_t> done_bytes = 0;
  const auto hash = [&](size_t /*lane*/, size_t index) {
    const Piece& piece = spine.pieces[pieces[index]];
    const std::vector<Extent> reads = reads_of(spine, piece);
    SourceBuffer buffer(SourceBuffer::footprint_bytes(reads));
    buffer.load(reads);
    sources[index] = SourceHasher(buffer, reads).finish();
    done_bytes += piece.size_bytes;
  };
  // A piece of a spine reads up to twice as much as one of an expert.
  run_lanes(divide_up(lanes, 2), pieces.size(), supervision, hash, [&] {
    supervision.report({"hashing the other tensors", done_bytes, spine.files.front().size_bytes});
  });
  return hash_of_sources(sources);
}

Hash resident_hash(const JobContext& job, const JobState& state) {
  if (job.plan.sequel) {
    const Hash recorded = recorded_resident_hash(job);
    if (recorded != Hash{} || !are_checked(job, state, *job.plan.sequel)) return recorded;
    return read_resident_hash(*job.plan.sequel, job.budget.lanes, job.options.supervision);
  }
  if (!job.plan.has_whole_spine) return {};
  std::vector<Hash> sources;
  for (const uint32_t piece : tensor_pieces(job.plan)) {
    const std::optional<PieceDigest>& digest = state.digests[piece];
    if (!digest) return {};
    sources.push_back(digest->source);
  }
  return hash_of_sources(sources);
}

}  // namespace kconv
