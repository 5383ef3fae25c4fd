#include "verify/source.h"

#include <algorithm>

#include "convert/replanner.h"
#include "convert/stages/extract.h"
#include "convert/stages/indexer.h"
#include "convert/stages/spine.h"
#include "formats/journal.h"
#include "formats/remains.h"
#include "formats/store_location.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/repair.h"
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
                   {.threads = options.threads, .supervision = options.supervision}) {}

  Replanner& replanner() { return replanner_; }

  // Those of the plan's files whose names start so.
  void compare_files(const Plan& plan, const std::string& manifest, std::string_view start = "") {
    const RecordedPieces recorded(files_, plan, manifest);
    std::vector<Target> targets;
    for (uint32_t i = 0; i < plan.files.size(); ++i) {
      const std::string path = plan.real_path(plan.files[i].path);
      if (!plan.files[i].path.starts_with(start)) continue;
      if (manifest.empty() || recorded.lists(i)) {
        targets.push_back({path, i});
      } else if (plan.stage != "extract") {
        report_other_plan(path);
      }
    }
    for (const std::string& name : recorded.unplanned()) report_other_plan(plan.real_path(name));
    compare(plan, recorded, std::move(targets));
  }

  void compare(const Plan& plan, const RecordedPieces& recorded, std::vector<Target> targets) {
    std::erase_if(targets, [&](const Target& target) {
      if (!recorded.has_same_layout(target.file)) report_other_plan(target.path);
      return !recorded.has_same_layout(target.file);
    });
    std::optional<Journal> lock;
    if (options_.repairs && !recorded.manifest().empty()) {
      lock.emplace(files_, journal_path_for(recorded.manifest()), Lock::kExclusive);
    }
    SourceComparison comparison(files_, plan, recorded, std::move(targets), options_);
    const std::vector<Difference> differences = comparison.run(verdict_);
    const std::vector<bool> is_mended =
        options_.repairs ? repair(files_, comparison, differences, options_.force, verdict_)
                         : std::vector<bool>(differences.size());
    for (size_t i = 0; i < differences.size(); ++i) {
      if (is_mended[i] &&
          comparison.targets()[differences[i].target].form == Target::Form::kMisfit) {
        continue;
      }
      add_once(comparison.problem_for(differences[i]),
               is_mended[i] ? verdict_.repaired : verdict_.problems);
      needs_force_ |= !is_mended[i] && (differences[i].cause == Difference::Cause::kOtherSource ||
                                        differences[i].cause == Difference::Cause::kUnrecorded);
    }
    for (const Target& target : comparison.targets()) {
      if (target.data_in_hole.empty()) continue;
      (options_.repairs ? verdict_.repaired : verdict_.problems)
          .push_back(data_in_hole(target.path, target.data_in_hole.front()));
    }
    verdict_.lacks_source |= plan.source.has_consumed();
  }

  Verdict finish() {
    if (needs_force_) {
      verdict_.notes.emplace_back(
          "no manifest vouches for some of this source's bytes; if they are the right ones, as "
          "after downloading a damaged file again, --repair --force takes them");
    }
    if (verdict_.lacks_source) {
      verdict_.notes.emplace_back(
          "what was made from deleted shards has only its checksums to go by, and can be repaired "
          "once they are downloaded again");
    }
    return verdict_;
  }

 private:
  // One line for a tensor, however many of its pieces differ.
  static void add_once(Problem problem, std::vector<Problem>& list) {
    if (list.empty() || list.back().path != problem.path || list.back().tensor != problem.tensor) {
      list.push_back(std::move(problem));
    }
  }

  void report_other_plan(const std::string& path) {
    verdict_.problems.push_back(
        problem_with(ProblemKind::kOtherSource, path,
                     "is not laid out as this source and the recorded options give"));
  }

  FileSystem& files_;
  const VerifyOptions& options_;
  ConsumableFiles source_files_;
  Replanner replanner_;
  Verdict verdict_;
  bool needs_force_ = false;
};

// Another tool's spine says in its keys all that it was made with.
Plan replan_unrecorded_spine(FileSystem& files, const StoreSource& source,
                             const std::string& path) {
  const GgufModel model = read_gguf(files, path);
  const Spine spine(model);
  return plan_spine(source, path,
                    {spine.keys.primary_folder, spine.keys.second_folder, spine.name,
                     model.inputs.front()->status.size_bytes < spine.full_bytes});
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

}  // namespace

Verdict compare_artifact(FileSystem& files, const std::string& artifact,
                         const std::string& manifest, const VerifyOptions& options) {
  SourceCheck check(files, artifact, options);
  check.compare_files(check.replanner().replan(ManifestReader(files, manifest).head(), artifact),
                      manifest);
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
      check.compare_files(check.replanner().replan(record->head, record->artifact), part.manifest,
                          record->head.experts ? file_name(part.path) : "");
    } else if (std::ranges::count(parts.spines, part.path, &StorePart::path) != 0) {
      check.compare_files(
          replan_unrecorded_spine(files, check.replanner().store_source(), part.path), "");
    } else {
      check.compare_files(plan_indexer(check.replanner().store_source(), part.path), "");
    }
  }
  compare_experts(files, parts, records, check);
  return check.finish();
}

}  // namespace kconv
