#include "verify/source.h"

#include <algorithm>

#include "convert/executor/output_lock.h"
#include "convert/stages/extract.h"
#include "convert/stages/indexer.h"
#include "convert/stages/spine.h"
#include "formats/indexer_location.h"
#include "formats/journal.h"
#include "formats/remains.h"
#include "formats/store_location.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/earlier_release.h"
#include "verify/meaning.h"
#include "verify/recorded_layout.h"
#include "verify/repair.h"
#include "verify/spine.h"
#include "verify/store_records.h"

namespace kconv {
namespace {

class SourceCheck {
 public:
  SourceCheck(FileSystem& files, const std::string& artifact, const VerifyOptions& options)
      : files_(files),
        options_(options),
        source_files_(files, remains_folder_for(files, artifact, options.manifest)),
        replanner_(source_files_, options.source, options.imatrix,
                   {.threads = options.threads, .supervision = options.supervision}),
        shards_(source_files_, replanner_.files(), options, verdict_) {}

  Replanner& replanner() { return replanner_; }

  SourceShards& shards() { return shards_; }

  Verdict& verdict() { return verdict_; }

  // Those of the artifact's files whose names start so.
  void compare_recorded(const std::string& manifest, const std::string& artifact,
                        std::string_view start = "") {
    const RecordedPlan plans = replan_as_recorded(files_, replanner_, manifest, artifact);
    const Plan& plan = plans.plan();
    const RecordedPieces recorded(files_, plan, manifest);
    bool fits = true;
    for (const std::string& name : recorded.unplanned()) {
      if (!name.starts_with(start)) continue;
      report_other_plan(plan.real_path(name));
      fits = false;
    }
    std::vector<Target> targets;
    for (uint32_t i = 0; fits && i < plan.files.size(); ++i) {
      if (recorded.lists(i) && plan.files[i].path.starts_with(start)) {
        targets.push_back({plan.real_path(plan.files[i].path), i});
      }
    }
    const std::vector<Problem> doubts = compare_bytes(plan, recorded, std::move(targets));
    if (fits && !shards_.has_damage() && (plans.recorded || !doubts.empty())) {
      judge_earlier_release(files_, plans.today, manifest, start, doubts, options_, verdict_);
    }
  }

  void compare_unrecorded(const Plan& plan) {
    std::vector<Target> targets;
    for (uint32_t i = 0; i < plan.files.size(); ++i) {
      targets.push_back({plan.real_path(plan.files[i].path), i});
      // The check of sizes has no plan to go by.
      const std::optional<FileStatus> status = files_.status(targets.back().path);
      if (status && !options_.repairs && status->size_bytes != plan.files[i].length_bytes()) {
        report_other_plan(targets.back().path);
      }
    }
    compare(plan, RecordedPieces(files_, plan, ""), std::move(targets));
  }

  void compare(const Plan& plan, const RecordedPieces& recorded, std::vector<Target> targets) {
    for (Problem& doubt : compare_bytes(plan, recorded, std::move(targets))) {
      add_once(std::move(doubt), verdict_.problems);
    }
  }

  void report_other_plan(const std::string& path) {
    verdict_.problems.push_back(
        problem_with(ProblemKind::kOtherSource, path,
                     "is not laid out as this source and the recorded options give"));
  }

  Verdict finish() {
    verdict_.lacks_source = replanner_.files().has_consumed() || shards_.has_damage();
    if (needs_force_ && !shards_.has_damage()) {
      verdict_.notes.emplace_back(
          "no manifest vouches for some of this source's bytes; if they are the right ones, as "
          "after downloading a damaged file again, --repair --force takes them");
    }
    if (replanner_.files().has_consumed()) {
      verdict_.notes.emplace_back(
          "what was made from deleted shards has only its checksums to go by, and can be repaired "
          "once they are downloaded again");
    }
    return verdict_;
  }

 private:
  static bool needs_force(const Difference& one) {
    return one.cause == Difference::Cause::kOtherSource ||
           one.cause == Difference::Cause::kUnrecorded;
  }

  // Not if they look like a broken download, or if the result would be half of each model.
  bool may_take_other_bytes(const Plan& plan, std::span<const Difference> differences) {
    std::vector<Extent> reads;
    for (const Difference& one : differences) {
      if (one.cause == Difference::Cause::kOtherParameters) return false;
      if (!needs_force(one)) continue;
      std::ranges::copy(reads_of(plan, plan.pieces[one.piece]), std::back_inserter(reads));
    }
    if (reads.empty()) return true;
    const std::vector<std::string> zeros = shards_.zeros_around(reads);
    for (const std::string& message : zeros) {
      if (std::ranges::count(verdict_.warnings, message) == 0) verdict_.warnings.push_back(message);
    }
    return zeros.empty() && has_same_settings(plan, differences);
  }

  // A header that was made in another way may or may not mean the same.
  static bool has_same_settings(const Plan& plan, std::span<const Difference> differences) {
    return std::ranges::none_of(differences, [&](const Difference& one) {
      return one.cause == Difference::Cause::kInDoubt &&
             !plan.sections[plan.pieces[one.piece].section].is_tensor;
    });
  }

  // Returns the pieces that bytes cannot judge.
  std::vector<Problem> compare_bytes(const Plan& plan, const RecordedPieces& recorded,
                                     std::vector<Target> targets) {
    std::erase_if(targets, [&](const Target& target) {
      if (!recorded.has_same_layout(target.file)) report_other_plan(target.path);
      return !recorded.has_same_layout(target.file);
    });
    std::optional<Journal> lock;
    if (options_.repairs && !recorded.manifest().empty()) {
      lock.emplace(files_, journal_path_for(recorded.manifest()), Lock::kExclusive);
    }
    std::optional<OutputLock> output_lock;
    if (options_.repairs) output_lock.emplace(files_, plan, Lock::kExclusive);
    SourceComparison comparison(files_, plan, recorded, std::move(targets), shards_, options_);
    const std::vector<Difference> differences = comparison.run(verdict_);
    const bool may_force = may_take_other_bytes(plan, differences);
    const std::vector<bool> is_mended =
        options_.repairs
            ? repair(files_, comparison, differences, options_.force && may_force, verdict_)
            : std::vector<bool>(differences.size());
    std::vector<Problem> doubts;
    for (size_t i = 0; i < differences.size(); ++i) {
      if (differences[i].cause == Difference::Cause::kInDoubt) {
        doubts.push_back(comparison.problem_for(differences[i]));
        continue;
      }
      if (is_mended[i] &&
          comparison.targets()[differences[i].target].form == Target::Form::kMisfit) {
        continue;
      }
      add_once(comparison.problem_for(differences[i]),
               is_mended[i] ? verdict_.repaired : verdict_.problems);
      needs_force_ |= may_force && !is_mended[i] && needs_force(differences[i]);
    }
    for (const Target& target : comparison.targets()) {
      if (target.data_in_hole.empty()) continue;
      (options_.repairs ? verdict_.repaired : verdict_.problems)
          .push_back(data_in_hole(target.path, target.data_in_hole.front()));
    }
    return doubts;
  }

  // One line for a tensor, however many of its pieces differ.
  static void add_once(Problem problem, std::vector<Problem>& list) {
    if (list.empty() || list.back().path != problem.path || list.back().tensor != problem.tensor) {
      list.push_back(std::move(problem));
    }
  }

  FileSystem& files_;
  const VerifyOptions& options_;
  ConsumableFiles source_files_;
  Replanner replanner_;
  Verdict verdict_;
  SourceShards shards_;
  bool needs_force_ = false;
};

// Another tool's spine says in its keys all that it was made with. ds4's dialect fixes every byte,
// and any other spine has the keys of the release that wrote it.
void compare_unrecorded_spine(FileSystem& files, const std::string& path,
                              const VerifyOptions& options, SourceCheck& check) {
  const StoreSource& source = check.replanner().store_source();
  const GgufModel model = read_gguf(files, path);
  const Spine spine(model);
  const Plan plan = plan_spine(source, path,
                               {spine.keys.primary_folder, spine.keys.second_folder, spine.name,
                                model.inputs.front()->status.size_bytes < spine.full_bytes});
  if (source.architecture().spine_dialect != nullptr ||
      plan.files.front().size_bytes == spine.real_bytes) {
    check.compare_unrecorded(plan);
  } else {
    compare_gguf(model, planned_model(plan, std::span(plan.files).first(1)), {}, options,
                 check.verdict());
  }
}

// Where nothing in the store says that it is K3.1's, the source does.
void compare_overlooked_indexer(FileSystem& files, const StoreParts& parts, SourceCheck& check) {
  const StoreSource& source = check.replanner().store_source();
  const auto is_indexer = [](const StorePart& part) { return part.path.ends_with(kIndexerPrefix); };
  if (parts.spines.empty() || !has_indexer(source) ||
      std::ranges::any_of(parts.others, is_indexer)) {
    return;
  }
  const std::string prefix = indexer_prefix_for(parts.spines.front().path);
  for (const std::string& path : {prefix + ".bin", prefix + ".json"}) {
    if (files.status(path)) continue;
    check.verdict().problems.push_back(missing_indexer(path));
    return;
  }
  check.compare_unrecorded(plan_indexer(source, prefix));
}

// A manifest can name any folder. One outside the store is written to only if the user has named
// it, or a record beside it says whose it is.
void refuse_unconfirmed_places(FileSystem& files, const StoreParts& parts, StoreRecords& records,
                               const VerifyOptions& options) {
  for (const StorePart& part : parts.all()) {
    const auto is_this = [&](const std::string& path) { return same_place(path, part.path); };
    const std::optional<std::string> found = find_manifest(files, part.path);
    const bool is_inside =
        !options.manifest.empty() &&
        (parts.artifact.empty() || stays_inside(relative_path(part.path, parts.artifact)));
    if (records.of(part) == nullptr || is_inside || (found && same_place(*found, part.manifest)) ||
        std::ranges::any_of(options.homes, is_this)) {
      continue;
    }
    fail_usage(
        "{}: is named by {}, but nothing beside it says so; to repair there, name the expert "
        "folders with --experts",
        part.path, part.manifest);
  }
}

// Each copy of an expert is compared, and one that has none goes where its manifest put it.
void compare_experts(FileSystem& files, const StoreParts& parts, StoreRecords& records,
                     SourceCheck& check) {
  const StoreSource& source = check.replanner().store_source();
  const Plan plan = plan_every_expert(source, parts.homes.front().path);
  if (records.geometry().value_or(source.geometry()) != source.geometry()) {
    return check.report_other_plan(parts.homes.front().path);
  }
  records.number_experts(source.geometry());
  std::vector<std::vector<Target>> targets(parts.homes.size());
  for (uint32_t expert = 0; expert < plan.files.size(); ++expert) {
    bool is_found = false;
    for (size_t home = 0; home < targets.size(); ++home) {
      std::string path = join_path(parts.homes[home].path, plan.files[expert].path);
      if (!files.status(path)) continue;
      targets[home].push_back({std::move(path), expert});
      is_found = true;
    }
    const std::string expected = is_found ? "" : records.expected_path(expert);
    for (size_t home = 0; home < targets.size() && !expected.empty(); ++home) {
      if (same_place(parts.homes[home].path, parent_path(expected))) {
        targets[home].push_back({expected, expert});
      }
    }
  }
  for (size_t home = 0; home < targets.size(); ++home) {
    check.compare(plan, RecordedPieces(files, plan, parts.homes[home].manifest),
                  std::move(targets[home]));
  }
}

void refuse_own_source(FileSystem& files, const std::string& artifact, const std::string& manifest,
                       const PlanSource& source) {
  ManifestHead head = ManifestReader(files, manifest).head();
  head.follow_rename(artifact);
  const std::string root = head.is_folder ? artifact : parent_path(artifact);
  const std::vector<const InputFile*> shards = source.shards();
  if (!shards.empty() && std::ranges::any_of(head.files, [&](const ManifestFile& file) {
        const std::optional<FileStatus> status = files.status(join_path(root, file.path));
        return status && status->same_file(shards.front()->status);
      })) {
    fail_usage("{}: is the source itself; give --source what it was made from, or use --checksums",
               artifact);
  }
}

}  // namespace

Verdict compare_artifact(FileSystem& files, const std::string& artifact,
                         const std::string& manifest, const VerifyOptions& options) {
  SourceCheck check(files, artifact, options);
  refuse_own_source(files, artifact, manifest, check.replanner().files());
  check.compare_recorded(manifest, artifact);
  return check.finish();
}

Verdict compare_store(FileSystem& files, const StoreParts& parts, const VerifyOptions& options) {
  SourceCheck check(files, parts.artifact.empty() ? parts.homes.front().path : parts.artifact,
                    options);
  StoreRecords records(files, parts, options);
  if (options.repairs) refuse_unconfirmed_places(files, parts, records, options);
  for (const StorePart& part : parts.all()) {
    if (std::ranges::count(parts.homes, part.path, &StorePart::path) != 0) continue;
    if (const Record* record = records.of(part)) {
      check.compare_recorded(part.manifest, record->artifact,
                             record->head.experts ? file_name(part.path) : "");
    } else if (std::ranges::count(parts.spines, part.path, &StorePart::path) != 0) {
      compare_unrecorded_spine(files, part.path, options, check);
    } else {
      check.compare_unrecorded(plan_indexer(check.replanner().store_source(), part.path));
    }
  }
  const auto is_unrecorded = [&](const StorePart& part) { return records.of(part) == nullptr; };
  if (!options.repairs && std::ranges::any_of(parts.all(), is_unrecorded)) {
    check.shards().warn_of_zeros();
  }
  compare_overlooked_indexer(files, parts, check);
  compare_experts(files, parts, records, check);
  return check.finish();
}

}  // namespace kconv
