#include "convert/executor/source_check.h"

#include <map>

#include "convert/executor/source_pass.h"
#include "convert/executor/zero_watch.h"
#include "convert/graph/scratch.h"
#include "convert/piece_check.h"
#include "quant/error.h"

namespace kconv {
namespace {

void check_values(const JobContext& job, JobState& state) {
  const uint64_t total_bytes = share_bytes(job) - finished_bytes(job, state);
  std::atomic<uint64_t> done_bytes = 0;
  const auto check = [&](const PieceMaker& maker, std::span<const Batch> batches) {
    maker.check_loaded();
    for (const Piece& piece : batches.front().run(job.plan).pieces(job.plan)) {
      done_bytes += batches.size() * piece.size_bytes;
    }
  };
  ZeroRanges zeros;
  SourcePass(job, zeros).run(make_batches(job, state), check, [&] {
    if (total_bytes == 0) return;
    job.options.supervision.report({"checking the source", done_bytes, total_bytes});
  });
  state.findings.add({zeros.take()});
}

}  // namespace

void demand_downloads(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  for (const uint32_t input : state.findings.checked) job.downloads.trust(input);
  if (!job.downloads.has_hashes()) return;
  // A shard falls to whoever writes the last file that is made from it.
  std::map<uint32_t, bool> is_ours;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (!plan.files[i].is_selected && !job.share[i]) continue;
    for (const uint32_t input : inputs_of(plan, plan.pieces_of(plan.files[i]))) {
      is_ours[input] = job.share[i];
    }
  }
  // The run that completes a set of experts also hashes the resident tensors.
  bool completes = plan.sequel && !job.options.part;
  for (size_t i = 0; completes && i < plan.files.size(); ++i) {
    completes = plan.files[i].is_selected || state.files[i] == FileState::kPublished;
  }
  if (completes) {
    for (const uint32_t input : inputs_of(*plan.sequel, plan.sequel->pieces)) is_ours[input] = true;
  }
  for (const InputFile* input : plan.source.bulk_inputs()) {
    if (is_ours[input->index]) job.downloads.demand(input->index);
  }
  if (plan.source.imatrix == nullptr) return;
  // Its values are part of the plan, so no work is worth starting with a damaged one.
  const auto imatrix = static_cast<uint32_t>(plan.source.inputs().size() - 1);
  job.downloads.demand(imatrix);
  job.downloads.finish({&imatrix, 1}, 1);
}

void find_own_damage(FileSystem& files, const PlanSource& source,
                     std::span<const InputFile* const> inputs, size_t lanes,
                     const Supervision& supervision, const OwnDamageReport& report) {
  SourceManifest manifest(files, source, inputs);
  if (!manifest.reader) return;
  const std::vector<bool> readable(manifest.listed.begin(), manifest.listed.end());
  find_damaged_pieces(
      files, manifest.root, manifest.head, *manifest.reader, readable, lanes, supervision,
      [&](const std::string&, const ManifestPiece& piece) { report(manifest, piece); });
}

void check_own_source(const JobContext& job) {
  const PlanSource& source = job.plan.source;
  // Once a shard is gone, this has been done.
  if (source.has_consumed()) return;
  find_own_damage(
      job.files, source, source.inputs(), job.budget.lanes, job.options.supervision,
      [&](const SourceManifest& manifest, const ManifestPiece& piece) {
        fail_input(
            "{}: wrong checksum for \"{}\"; repair it before it is consumed, or if it was edited "
            "on purpose delete {}",
            manifest.listed[piece.file]->path, piece.tensor, manifest.path);
      });
  if (const std::vector<std::string> edits = own_edit_warnings(job.files, source); !edits.empty()) {
    fail_input("{}, and otherwise delete that manifest before it is consumed", edits.front());
  }
}

void check_sequel(const JobContext& job, JobState& state) {
  if (!job.plan.sequel || (job.plan.is_in_place && job.options.force)) return;
  const std::vector<Section>& sections = job.plan.sequel->sections;
  job.downloads.demand_all();
  constexpr uint64_t kWeightsAtOnce = 1 << 18;
  const Supervision& supervision = job.options.supervision;
  ZeroRanges zeros;
  const ZeroWatch watch(job.plan, zeros);
  const auto read = [&](size_t /*lane*/, size_t index) {
    if (!sections[index].is_tensor) return;
    const Tensor& tensor = *sections[index].tensor;
    Codec idle = *sections[index].codec;  // its range is checked, and nothing is encoded
    idle.encoder = [](const Rows&, MutableBytes) {};
    const uint64_t step = divide_up(kWeightsAtOnce, tensor.columns());
    for (uint64_t row = 0; row < tensor.rows() && tensor.yields(kF32); row += step) {
      supervision.check();
      const Tile tile = tensor.whole().with_rows(row, std::min(step, tensor.rows() - row));
      const FetchingSource source;
      ReadContext context{source};
      read_as(tensor, tile, idle, context,
              Scratch(tile.weights()).bytes().first(idle.bytes_for(tile.weights())));
      std::vector<Extent> reads;
      tensor.list_reads(tile, reads);
      watch.scan(source, reads);
    }
  };
  try {
    run_lanes(job.budget.lanes, sections.size(), supervision, read, [] {});
  } catch (const Error& error) {
    // A damaged download explains a bad value, and has a remedy.
    if (error.kind() == ErrorKind::kInput) job.downloads.finish_all(job.budget.lanes);
    throw;
  }
  state.findings.add({zeros.take()});
}

void check_source(const JobContext& job, JobState& state) {
  check_values(job, state);
  job.downloads.finish_all(job.budget.lanes);
}

}  // namespace kconv
