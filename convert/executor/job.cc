#include "convert/executor/job.h"

#include <algorithm>
#include <deque>
#include <set>

#include "convert/executor/filling.h"
#include "convert/executor/home_links.h"
#include "convert/executor/model_parts.h"
#include "convert/executor/needed_inputs.h"
#include "convert/executor/only_copy.h"
#include "convert/executor/output_lock.h"
#include "convert/executor/resident_hash.h"
#include "convert/executor/source_check.h"
#include "convert/executor/source_manifest.h"
#include "convert/executor/space.h"
#include "convert/executor/survey.h"
#include "convert/executor/zero_report.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "formats/store_location.h"
#include "formats/vocabulary/cut_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Whether the job takes the place of the only record that some experts are not their store's.
bool supersedes_replacement(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  std::set<std::string> listed;
  for (size_t i = 0; plan.experts && i < plan.files.size(); ++i) {
    if (plan.files[i].is_selected || state.files[i] == FileState::kPublished) {
      listed.insert(file_name(plan.files[i].path));
    }
  }
  if (!plan.experts || listed.size() == plan.files.size()) return false;
  const auto is_unlisted = [&](const std::string& path) {
    return ExpertId::parse(file_name(path)) && !listed.contains(file_name(path));
  };
  return std::ranges::any_of(plan.homes, [&](const Home& home) {
    const std::optional<std::string> manifest =
        find_manifest(job.files, job.paths.final_path(home.name));
    const std::optional<JournalHead> old =
        manifest ? latest_head(job.files, *manifest) : std::nullopt;
    return old && old->stage != "extract" &&
           (old->follows_replacement || std::ranges::any_of(old->files, is_unlisted));
  });
}

void write_manifest(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  ManifestHead head{
      .stage = plan.stage,
      .plan = job.identity,
      .artifact = relative_path(plan.artifact, parent_path(job.paths.manifest())),
      .is_folder = plan.is_folder,
      .planned_files = plan.files.size(),
      .options = plan.options,
      .sources = source_stamps(plan),
      .checked = {state.findings.checked.begin(), state.findings.checked.end()},
      .zeros = joined(state.findings.zeros),
      .earlier_zeros = earlier_zeros(job.files, plan.source),
      .origin = {config_hash(plan.source), plan.origin.resident_sample, plan.origin.expert_sample,
                 plan.origin.norms, resident_hash(job, state)},
      .experts = plan.experts,
      .homes = plan.homes,
      .follows_replacement = state.follows_replacement};
  if (job.is_only_copy || (job.options.consumption != nullptr && !state.keeps_source)) {
    head.remains =
        absolute_path(remains_folder_for(job.files, plan.artifact, job.options.manifest));
  }
  // A manifest does not vouch for zeros, which kconv may have copied from a broken download.
  std::erase_if(head.zeros, [&](const SourceRange& range) {
    return state.findings.checked.contains(range.source) &&
           job.downloads.hashes().published(range.source) != nullptr;
  });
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
  if (const Checkpoint* checkpoint = plan.source.checkpoint) {
    manifest.add_source_config(JsonWriter().value(checkpoint->config()).finish());
  }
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

void refuse_other_uses_of_source(const Plan& plan, const JobOptions& options) {
  if (plan.is_in_place && (options.part || options.consumption != nullptr)) {
    fail_usage("--replace-in: cannot be used with --part or --consume-source; give one of them");
  }
  if (options.consumption == nullptr) return;
  if (options.part) {
    fail_usage(
        "--consume-source: cannot be used with --part, since parts share their shards; give one of "
        "them");
  }
  if (!std::ranges::all_of(plan.files, &PlannedFile::is_selected)) {
    fail_usage(
        "--consume-source: can delete nothing before the spine is written, which comes last with "
        "--layers or --expert-range; leave those out");
  }
}

// Planning passes over templates and the files that are only copied, so that an artifact that
// exists can always be planned again and verified.
void expect_whole_companions(const Plan& plan) {
  const Checkpoint* checkpoint = plan.source.checkpoint;
  if (checkpoint == nullptr || plan.source.has_consumed()) return;
  for (const InputFile* input : checkpoint->companions()) {
    const bool is_copied =
        plan.is_folder && std::ranges::count(plan.files, input->name, &PlannedFile::path) != 0;
    if (is_copied || input->name.ends_with(".jinja")) expect_whole_companion(*checkpoint, *input);
  }
}

// One plan, from its checks to its manifest. It holds its locks throughout.
class Job {
 public:
  Job(FileSystem& files, const Plan& plan, JobOptions options, DownloadCheck& downloads,
      uint64_t fixed_memory_bytes)
      : options_(std::move(options)),
        paths_(files, plan, options_.manifest),
        context_(checked_context(files, plan, downloads, fixed_memory_bytes)),
        journals_(context_),
        state_(survey(context_, journals_)),
        links_(context_, state_) {
    if (options_.consumption != nullptr && !context_.is_only_copy) refuse_taking_needed_shards();
    if (!state_.replaces) return;
    // A job that resumes may have its leave to replace from its journal.
    refuse_taking_neighbours_files(files, plan, options_, true);
    refuse_if_needed(files, replaced_paths());
    // The output may be named as an expert or a record of one.
    if (!plan.is_folder && !plan.artifact.ends_with(".gguf") && !context_.is_only_copy) {
      refuse_if_only_copy(files, plan.artifact);
    }
    if (!plan.is_folder && !files.status(paths_.manifest()) &&
        state_.files.front() == FileState::kUnstarted) {
      refuse_replacing_part_of_model(files, plan);
    }
  }

  void add_needs(SpaceNeeds& needs) const { needs.add(context_, state_); }
  void try_holes() const { check_holes(context_, state_); }

  bool replaces() const { return state_.replaces && !options_.part; }

  // The last of the checks, for a job that gives something up before it ends, or that follows one
  // which replaces its old files. They read the source.
  void check_before_losses(bool follows_replacement) {
    if (!context_.plan.is_in_place && replaces() && !state_.is_finished) {
      check_sequel(context_, state_);
    }
    // Any other job's checks come with the writing, and the old files stay until its end.
    if (options_.consumption == nullptr && !context_.plan.is_in_place && !follows_replacement) {
      return;
    }
    // The old store stops working with its first new file, so a run that writes only some layers
    // answers for the runs to come.
    JobContext checked = context_;
    if (context_.plan.is_in_place && state_.replaces &&
        std::ranges::none_of(state_.digests, &std::optional<PieceDigest>::has_value)) {
      checked.share.assign(checked.share.size(), true);
      check_sequel(checked, state_);
    }
    if (context_.plan.is_in_place && !state_.is_finished) refuse_replacing_in_doubt();
    demand_downloads(checked, state_);
    if (options_.consumption != nullptr) {
      consumer_.emplace(context_, state_).prepare();
      warn_of_zeros();
    } else if (!state_.is_finished) {
      check_source(checked, state_);
      if (context_.plan.is_in_place) refuse_replacing_by_zeros();
    }
  }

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
    for (ZeroFinding& finding : suspect_zeros(context_, state_.findings.zeros)) {
      report.warnings.push_back(std::move(finding.message));
    }
    if (consumer_) consumer_->add_to(report);
    for (const std::optional<PieceDigest>& digest : state_.digests) {
      if (digest) report.inexact_scales += digest->inexact_scales;
    }
    if (context_.plan.measures_error) report.sections = report_sections(context_.plan, state_);
    return report;
  }

 private:
  // Another consuming job's locks end when it is killed.
  void refuse_taking_needed_shards() const {
    std::vector<std::string> paths;
    for (const Consumption::Shard& shard : options_.consumption->shards) {
      if (shard.reason_to_keep.empty()) paths.push_back(shard.input->path);
    }
    refuse_if_needed(context_.files, paths, "leave out --consume-source");
  }

  std::vector<std::string> replaced_paths() const {
    std::vector<std::string> names = state_.stale_files;
    for (const PlannedFile& file : context_.plan.files) {
      if (file.is_selected) names.push_back(file.path);
    }
    for (std::string& name : names) name = paths_.final_path(name);
    return names;
  }

  void warn_of_zeros() const {
    for (const ZeroFinding& finding : suspect_zeros(context_, state_.findings.zeros)) {
      options_.on_warning(finding.message);
    }
  }

  void refuse_replacing_in_doubt() const {
    for (const Plan* plan : {&context_.plan, context_.plan.sequel.get()}) {
      if (options_.force || plan == nullptr || plan->warnings.empty()) continue;
      fail_input("{}, or add --force to replace {} all the same", plan->warnings.front(),
                 context_.plan.artifact);
    }
    if (options_.force ||
        source_warnings(context_.files, context_.plan.source, context_.downloads.hashes())
            .empty()) {
      return;
    }
    fail_input(
        "{}: would be replaced from a source that may be damaged, as the warning says; mend it, or "
        "add --force",
        context_.plan.artifact);
  }

  void refuse_replacing_by_zeros() const {
    const std::vector<ZeroFinding> zeros = suspect_zeros(context_, state_.findings.zeros);
    if (zeros.empty() || options_.force) return;
    fail_input("{}, and if it is the same add --force", zeros.front().message);
  }

  void write(JobReport& report) {
    const auto start = std::chrono::steady_clock::now();
    if (lock_) lock_->take_the_rest();
    Consumer* consumer = consumer_ ? &*consumer_ : nullptr;
    demand_downloads(context_, state_);
    if (!context_.is_only_copy) {
      remove_consumer(context_.files, remains_folder_for(context_.files, context_.plan.artifact,
                                                         options_.manifest));
    }
    const bool cannot_start_over =
        context_.is_only_copy || (consumer != nullptr && !state_.keeps_source);
    if (!state_.is_finished) {
      state_.follows_replacement = supersedes_replacement(context_, state_);
      OutputSet outputs(context_, state_, journals_);
      if (cannot_start_over) mark_needed_inputs(context_);
      if (!options_.part) links_.write();
      report.reused_bytes = fill_pieces(context_, state_, outputs, consumer);
      if (!options_.part) {
        outputs.finish();
        if (consumer != nullptr) consumer->delete_finished_shards(&outputs);
        write_manifest(context_, state_);
        journals_.own().remove();
      }
    } else {
      // The run that finished it may have died before its journal's removal was synced.
      context_.files.sync_directory(parent_path(paths_.manifest()));
      if (!options_.part) context_.downloads.finish_all(context_.budget.lanes);
      if (cannot_start_over && !context_.is_only_copy) {
        links_.write();
        write_manifest(context_, state_);
      }
      if (consumer != nullptr) consumer->delete_finished_shards(nullptr);
    }
    if (cannot_start_over) unmark_needed_inputs(context_);
    report.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  JobContext checked_context(FileSystem& files, const Plan& plan, DownloadCheck& downloads,
                             uint64_t fixed_memory_bytes) {
    refuse_other_uses_of_source(plan, options_);
    paths_.check_safe(files);
    check_manifest_place(files, paths_);
    const Budget budget =
        divide_memory(files, plan, options_, fixed_memory_bytes, downloads.has_hashes());
    options_.supervision.check();
    if (!options_.is_dry_run) {
      files.make_directories(parent_path(paths_.manifest()));
      lock_.emplace(files, plan, options_.part ? Lock::kShared : Lock::kExclusive);
    }
    const Hash identity = plan_identity(plan);
    return {files,
            plan,
            options_,
            paths_,
            downloads,
            identity,
            budget,
            share_of(plan, options_.part),
            guard_only_copy(files, plan, options_, identity)};
  }

  JobOptions options_;
  OutputPaths paths_;
  std::optional<OutputLock> lock_;
  JobContext context_;
  JobJournals journals_;
  JobState state_;
  HomeLinks links_;
  std::optional<Consumer> consumer_;
};

Space tightest_space(const std::deque<Job>& jobs) {
  SpaceNeeds needs;
  for (const Job& job : jobs) job.add_needs(needs);
  return needs.tightest();
}

void refuse_if_short(const Space& space, const std::string& artifact) {
  if (space.spare_bytes() >= 0) return;
  fail_resource(
      "{}: needs {} more bytes, but {} has only {} free; free some space, or choose another output",
      artifact, space.needed_bytes, space.folder, space.free_bytes);
}

}  // namespace

std::vector<JobReport> run_jobs(FileSystem& files, std::span<const Plan> plans,
                                const JobOptions& options) {
  std::ranges::for_each(plans, expect_whole_companions);
  const PlanSource& source = plans.back().source;
  DownloadCheck downloads(files, source, options.supervision);
  if (const std::optional<std::string>& complaint = downloads.hashes().unfinished()) {
    fail(ErrorKind::kInput, *complaint);
  }
  std::set<std::string> told;
  const auto warn = [&](const std::string& warning) {
    if (told.insert(warning).second && options.on_warning) options.on_warning(warning);
  };
  const uint64_t fixed_bytes = fixed_memory_bytes(plans);  // with the hashes, which are held by now
  std::deque<Job> jobs;
  for (const Plan& plan : plans) {
    require(plan.source.inputs() == source.inputs());
    JobOptions own = options;
    own.on_warning = warn;
    if (&plan != &plans.back()) own.manifest.clear();
    jobs.emplace_back(files, plan, std::move(own), downloads, fixed_bytes);
  }
  const Space space = tightest_space(jobs);
  if (!options.is_dry_run) {
    refuse_if_short(space, plans.back().artifact);
    for (const Job& job : jobs) job.try_holes();
  }
  std::vector<std::string> edits = source_warnings(files, source, downloads.hashes());
  std::ranges::for_each(edits, warn);
  if (options.on_start) options.on_start();
  if (!options.is_dry_run) {
    bool follows_replacement = false;
    for (Job& job : jobs) {
      job.check_before_losses(follows_replacement);
      follows_replacement |= job.replaces();
    }
    // It may have to keep its source after all.
    if (options.consumption != nullptr) {
      refuse_if_short(tightest_space(jobs), plans.back().artifact);
    }
  }
  std::vector<JobReport> reports;
  reports.reserve(jobs.size());
  for (Job& job : jobs) {
    std::vector<std::string>& warnings = reports.emplace_back(job.run(space)).warnings;
    warnings.insert(warnings.begin(), edits.begin(), edits.end());
    std::ranges::for_each(warnings, warn);
  }
  return reports;
}

JobReport run_job(FileSystem& files, const Plan& plan, const JobOptions& options) {
  return run_jobs(files, {&plan, 1}, options).front();
}

}  // namespace kconv
