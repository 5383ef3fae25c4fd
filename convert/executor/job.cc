#include "convert/executor/job.h"

#include <deque>

#include "convert/executor/filling.h"
#include "convert/executor/home_links.h"
#include "convert/executor/space.h"
#include "convert/executor/survey.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "quant/error.h"

namespace kconv {
namespace {

void write_manifest(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  const Checkpoint* checkpoint = plan.source.checkpoint;
  const std::string config =
      checkpoint == nullptr ? "" : JsonWriter().value(checkpoint->config()).finish();
  ManifestHead head{
      .stage = plan.stage,
      .plan = job.identity,
      .artifact = relative_path(plan.artifact, parent_path(job.paths.manifest())),
      .is_folder = plan.is_folder,
      .planned_files = plan.files.size(),
      .options = plan.options,
      .sources = source_stamps(plan),
      .origin = {hash_of(bytes_of(config)), plan.origin.resident_sample, plan.origin.expert_sample},
      .experts = plan.experts,
      .homes = plan.homes};
  std::vector<const PlannedFile*> published;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (state.files[i] != FileState::kPublished) continue;
    const PlannedFile& file = *published.emplace_back(&plan.files[i]);
    head.files.push_back(
        {file.path, file.length_bytes(), file.is_entry, state.modified_ns[i], file.hole_bytes});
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
  if (checkpoint != nullptr) {
    manifest.add_source_config(config);
    for (const StoredTensor& tensor : checkpoint->tensors()) {
      manifest.add_source_tensor(tensor.name, tensor.dtype->name, tensor.shape, tensor.data);
    }
  } else {
    for (const GgufTensor& tensor : plan.source.gguf->tensors) {
      manifest.add_source_tensor(tensor.name, tensor.codec->name, tensor.shape, tensor.data);
    }
  }
  manifest.commit();
}

// Pieces are added in their own order, so the sums do not depend on the order of the work.
std::vector<SectionReport> report_sections(const Plan& plan, const JobState& state) {
  std::vector<SectionReport> reports(plan.sections.size());
  for (size_t i = 0; i < plan.pieces.size(); ++i) {
    SectionReport& report = reports[plan.pieces[i].section];
    const PieceDigest digest = state.digests[i].value_or(PieceDigest{});
    report.is_written = report.is_written && state.digests[i];
    report.inexact_scales += digest.inexact_scales;
    report.distortion += digest.distortion;
  }
  return reports;
}

void check_manifest_place(FileSystem& files, const OutputPaths& paths) {
  const std::string folder = nearest_existing(files, parent_path(paths.manifest()));
  if (files.is_writable(folder)) return;
  fail_resource(
      "{}: cannot be written, because {} is not writable; choose another output, or name "
      "another place with --manifest",
      paths.manifest(), folder);
}

// One plan, from its checks to its manifest. It holds the journal's lock throughout.
class Job {
 public:
  Job(FileSystem& files, const Plan& plan, JobOptions options, uint64_t fixed_memory_bytes)
      : options_(std::move(options)),
        paths_(files, plan, options_.manifest),
        context_(checked_context(files, plan, fixed_memory_bytes)),
        journal_(files, paths_.journal(), !options_.is_dry_run),
        state_(survey(context_, journal_)),
        links_(context_, state_) {}

  void add_needs(SpaceNeeds& needs) const { needs.add(context_, state_); }
  void try_holes() const { check_holes(context_, state_); }

  JobReport run(const Space& space) {
    JobReport report{.manifest = paths_.manifest(),
                     .total_bytes = selected_bytes(context_.plan),
                     .resumed_bytes = finished_bytes(context_.plan, state_),
                     .needed_bytes = space.needed_bytes,
                     .free_bytes = space.free_bytes,
                     .minimum_memory_bytes = context_.budget.minimum_bytes,
                     .was_finished = state_.is_finished};
    for (const std::string& name : state_.stale_files) {
      if (context_.files.status(paths_.final_path(name))) {
        report.removed_files.push_back(paths_.final_path(name));
      }
    }
    if (!options_.is_dry_run && !state_.is_finished) {
      const auto start = std::chrono::steady_clock::now();
      OutputSet outputs(context_, state_, journal_);
      links_.write();
      fill_pieces(context_, state_, outputs);
      outputs.finish();
      write_manifest(context_, state_);
      journal_.remove();
      report.seconds =
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    for (const std::optional<PieceDigest>& digest : state_.digests) {
      if (digest) report.inexact_scales += digest->inexact_scales;
    }
    if (context_.plan.measures_error) report.sections = report_sections(context_.plan, state_);
    return report;
  }

 private:
  JobContext checked_context(FileSystem& files, const Plan& plan,
                             uint64_t fixed_memory_bytes) const {
    paths_.check_safe(files);
    check_manifest_place(files, paths_);
    const Budget budget = divide_memory(files, plan, options_, fixed_memory_bytes);
    if (budget.band_bytes != 0) plan.source.checkpoint->transposer().set_memory(budget.band_bytes);
    options_.supervision.check();
    if (!options_.is_dry_run) files.make_directories(parent_path(paths_.manifest()));
    return {files, plan, options_, paths_, plan_identity(plan), budget};
  }

  JobOptions options_;
  OutputPaths paths_;
  JobContext context_;
  Journal journal_;
  JobState state_;
  HomeLinks links_;
};

}  // namespace

std::vector<JobReport> run_jobs(FileSystem& files, std::span<const Plan> plans,
                                const JobOptions& options) {
  const uint64_t fixed_bytes = fixed_memory_bytes(plans);
  std::deque<Job> jobs;
  SpaceNeeds needs;
  for (const Plan& plan : plans) {
    JobOptions own = options;
    if (&plan != &plans.back()) own.manifest.clear();
    jobs.emplace_back(files, plan, std::move(own), fixed_bytes).add_needs(needs);
  }
  const Space space = needs.tightest();
  if (!options.is_dry_run) {
    if (space.spare_bytes() < 0) {
      fail_resource(
          "{}: needs {} more bytes, but {} has only {} free; free some space, or choose another "
          "output",
          plans.back().artifact, space.needed_bytes, space.folder, space.free_bytes);
    }
    for (const Job& job : jobs) job.try_holes();
  }
  std::vector<JobReport> reports;
  reports.reserve(jobs.size());
  for (Job& job : jobs) reports.push_back(job.run(space));
  return reports;
}

JobReport run_job(FileSystem& files, const Plan& plan, const JobOptions& options) {
  return run_jobs(files, {&plan, 1}, options).front();
}

}  // namespace kconv
