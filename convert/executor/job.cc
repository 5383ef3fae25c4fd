#include "convert/executor/job.h"

#include <map>

#include "convert/executor/filling.h"
#include "convert/executor/survey.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Generous sizes of a piece's and a source tensor's records, in the journal and manifest together.
constexpr uint64_t kRecordBytesPerPiece = 400;
constexpr uint64_t kRecordBytesPerTensor = 160;

struct Space {
  std::string folder;
  uint64_t needed_bytes = 0;
  uint64_t free_bytes = 0;

  int64_t spare_bytes() const {
    return static_cast<int64_t>(std::min<uint64_t>(free_bytes, INT64_MAX) - needed_bytes);
  }
};

// Of the filesystems that the job writes to, the one with the least to spare.
Space tightest_space(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  std::map<std::string, uint64_t> by_folder;
  by_folder[parent_path(job.paths.manifest())] =
      state.is_finished ? 0
                        : plan.pieces.size() * kRecordBytesPerPiece +
                              plan.source->tensors().size() * kRecordBytesPerTensor;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (!plan.files[i].is_selected || state.files[i] == FileState::kPublished) continue;
    const std::string temporary = job.paths.temporary_path(plan.files[i].path);
    const uint64_t held = job.files.status(temporary).value_or(FileStatus{}).allocated_bytes;
    const uint64_t size = round_up(plan.files[i].size_bytes, kStreamAlignment);
    by_folder[parent_path(temporary)] += size - std::min(size, held);
  }
  std::map<uint64_t, Space> by_device;
  for (const auto& [folder, bytes] : by_folder) {
    const std::string existing = nearest_existing(job.files, folder);
    Space& space = by_device[job.files.status(existing).value_or(FileStatus{}).device];
    space = {existing, space.needed_bytes + bytes, job.files.free_bytes(existing)};
  }
  return std::ranges::min_element(by_device, {},
                                  [](const auto& entry) { return entry.second.spare_bytes(); })
      ->second;
}

void write_manifest(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  ManifestHead head{.stage = plan.stage,
                    .plan = job.identity,
                    .artifact = relative_path(plan.artifact, parent_path(job.paths.manifest())),
                    .is_folder = plan.is_folder,
                    .planned_files = plan.files.size(),
                    .options = plan.options,
                    .sources = source_stamps(plan)};
  std::vector<const PlannedFile*> published;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (state.files[i] != FileState::kPublished) continue;
    const PlannedFile& file = *published.emplace_back(&plan.files[i]);
    head.files.push_back({file.path, file.size_bytes, file.is_entry, state.modified_ns[i]});
  }

  ManifestWriter manifest(job.files, job.paths.manifest(), head);
  for (size_t file = 0; file < published.size(); ++file) {
    for (uint32_t i = published[file]->first_piece; i < published[file]->end_piece; ++i) {
      const Piece& piece = plan.pieces[i];
      const Section& section = plan.sections[piece.section];
      manifest.add_piece({file, piece.offset_bytes, piece.size_bytes, section.name,
                          std::string(section.is_tensor ? section.type() : ""),
                          parameters_hash(plan, piece), state.digests[i].value_or(PieceDigest{})});
    }
  }
  manifest.add_source_config(JsonWriter().value(plan.source->config()).finish());
  for (const StoredTensor& tensor : plan.source->tensors()) manifest.add_source_tensor(tensor);
  manifest.commit();
}

void check_manifest_place(FileSystem& files, const OutputPaths& paths) {
  const std::string folder = nearest_existing(files, parent_path(paths.manifest()));
  if (files.is_writable(folder)) return;
  fail_resource(
      "{}: cannot be written, because {} is not writable; choose another output, or name "
      "another place with --manifest",
      paths.manifest(), folder);
}

}  // namespace

JobReport run_job(FileSystem& files, const Plan& plan, const JobOptions& options) {
  const OutputPaths paths(files, plan, options.manifest);
  paths.check_safe(files);
  check_manifest_place(files, paths);
  const JobContext job{files,
                       plan,
                       options,
                       paths,
                       plan_identity(plan),
                       divide_memory(files, plan, options.threads, options.max_memory_bytes)};
  options.supervision.check();

  if (!options.is_dry_run) files.make_directories(parent_path(paths.manifest()));
  Journal journal(files, paths.journal(), !options.is_dry_run);
  JobState state = survey(job, journal);
  const Space space = tightest_space(job, state);
  JobReport report{.manifest = paths.manifest(),
                   .total_bytes = selected_bytes(plan),
                   .resumed_bytes = finished_bytes(plan, state),
                   .needed_bytes = space.needed_bytes,
                   .free_bytes = space.free_bytes,
                   .minimum_memory_bytes = job.budget.minimum_bytes,
                   .was_finished = state.is_finished};
  for (const std::string& name : state.stale_files) {
    if (files.status(paths.final_path(name))) {
      report.removed_files.push_back(paths.final_path(name));
    }
  }

  if (!options.is_dry_run && !state.is_finished) {
    if (space.spare_bytes() < 0) {
      fail_resource(
          "{}: needs {} more bytes, but {} has only {} free; free some space, or choose "
          "another output",
          plan.artifact, space.needed_bytes, space.folder, space.free_bytes);
    }
    OutputSet outputs(job, state, journal);
    fill_pieces(job, state, outputs);
    outputs.finish();
    write_manifest(job, state);
    journal.remove();
  }
  for (const std::optional<PieceDigest>& digest : state.digests) {
    if (digest) report.inexact_scales += digest->inexact_scales;
  }
  return report;
}

}  // namespace kconv
