#include "convert/executor/job.h"

#include <deque>

#include "convert/executor/filling.h"
#include "convert/executor/home_links.h"
#include "convert/executor/only_copy.h"
#include "convert/executor/space.h"
#include "convert/executor/survey.h"
#include "convert/executor/zero_report.h"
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
      .zeros = joined(state.zeros),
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
  if (checkpoint != nullptr) manifest.add_source_config(config);
  plan.source.for_each_tensor(
      [&](const auto&... fields) { manifest.add_source_tensor(fields...); });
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
        journals_(context_),
        state_(survey(context_, journals_)),
        links_(context_, state_) {}

  void add_needs(SpaceNeeds& needs) const { needs.add(context_, state_); }
  void try_holes() const { check_holes(context_, state_); }

  JobReport run(const Space& space) {
    JobReport report{.manifest = paths_.manifest(),
                     .file_count = static_cast<uint64_t>(std::ranges::count(context_.share, true)),
                     .total_bytes = share_bytes(context_),
                     .resumed_bytes = finished_bytes(context_, state_),
                     .needed_bytes = space.needed_bytes,
                     .free_bytes = space.free_bytes,
                     .minimum_memory_bytes = context_.budget.minimum_bytes,
                     .was_finished = state_.is_finished,
                     .warnings = state_.warnings};
    for (const std::string& name : state_.stale_files) {
      if (context_.files.status(paths_.final_path(name))) {
        report.removed_files.push_back(paths_.final_path(name));
      }
    }
    if (!options_.is_dry_run) write(report);
    for (ZeroFinding& finding : describe_zeros(context_.plan.source, state_.zeros)) {
      report.warnings.push_back(std::move(finding.message));
    }
    for (const std::optional<PieceDigest>& digest : state_.digests) {
      if (digest) report.inexact_scales += digest->inexact_scales;
    }
    if (context_.plan.measures_error) report.sections = report_sections(context_.plan, state_);
    return report;
  }

 private:
  void write(JobReport& report) {
    const auto start = std::chrono::steady_clock::now();
    std::optional<Consumer> consumer;
    if (options_.consumption != nullptr) consumer.emplace(context_, state_).prepare();
    if (!state_.is_finished) {
      OutputSet outputs(context_, state_, journals_);
      if (!options_.part) links_.write();
      report.reused_bytes = fill_pieces(context_, state_, outputs, consumer ? &*consumer : nullptr);
      if (!options_.part) {
        outputs.finish();
        if (consumer) consumer->delete_finished_shards(&outputs);
        write_manifest(context_, state_);
        journals_.own().remove();
      }
    } else {
      // The run that finished it may have died before its journal's removal was synced.
      context_.files.sync_directory(parent_path(paths_.manifest()));
      if (consumer) consumer->delete_finished_shards(nullptr);
    }
    if (consumer) consumer->add_to(report);
    report.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  JobContext checked_context(FileSystem& files, const Plan& plan,
                             uint64_t fixed_memory_bytes) const {
    const Hash identity = plan_identity(plan);
    const bool is_only_copy = guard_only_copy(files, plan, options_, identity);
    if (plan.is_in_place && (options_.part || options_.consumption != nullptr)) {
      fail_usage("--replace-in: cannot be used with --part or --consume-source; give one of them");
    }
    if (options_.consumption != nullptr &&
        !std::ranges::all_of(plan.files, &PlannedFile::is_selected)) {
      fail_usage(
          "--consume-source: can delete nothing before the spine is written, which comes last with "
          "--layers or --expert-range; leave those out");
    }
    paths_.check_safe(files);
    check_manifest_place(files, paths_);
    const Budget budget = divide_memory(files, plan, options_, fixed_memory_bytes);
    options_.supervision.check();
    if (!options_.is_dry_run) files.make_directories(parent_path(paths_.manifest()));
    return {files,       plan, options_, paths_, identity, budget, share_of(plan, options_.part),
            is_only_copy};
  }

  JobOptions options_;
  OutputPaths paths_;
  JobContext context_;
  JobJournals journals_;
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
  if (options.on_start) options.on_start();
  std::vector<JobReport> reports;
  reports.reserve(jobs.size());
  for (Job& job : jobs) reports.push_back(job.run(space));
  return reports;
}

JobReport run_job(FileSystem& files, const Plan& plan, const JobOptions& options) {
  return run_jobs(files, {&plan, 1}, options).front();
}

}  // namespace kconv
