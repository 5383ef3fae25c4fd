#include "convert/executor/parts.h"

#include <algorithm>
#include <set>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// In the time of copying a byte. A search takes far longer than the bytes that it writes.
uint64_t cost_of(const Plan& plan, const PlannedFile& file) {
  constexpr uint64_t kEncodedWeightCost = 16;
  uint64_t cost = file.size_bytes + 1;
  for (const Section& section : plan.sections_of(file)) {
    if (!section.is_encoded() || !section.codec->weighs_columns()) continue;
    cost += kEncodedWeightCost * element_count(section.tensor->shape());
  }
  return cost;
}

}  // namespace

// The largest file goes to the part that has the least so far.
std::vector<bool> share_of(const Plan& plan, const std::optional<Part>& part) {
  std::vector<bool> share(plan.files.size());
  std::vector<std::pair<uint64_t, size_t>> costs;
  for (size_t i = 0; i < share.size(); ++i) {
    share[i] = plan.files[i].is_selected && !part;
    if (plan.files[i].is_selected && part) costs.emplace_back(cost_of(plan, plan.files[i]), i);
  }
  if (!part) return share;
  std::ranges::stable_sort(costs, std::greater(), &std::pair<uint64_t, size_t>::first);
  std::set<std::pair<uint64_t, uint32_t>> loads;
  for (uint32_t number = 1; number <= std::min<size_t>(part->count, costs.size()); ++number) {
    loads.emplace(0, number);
  }
  for (const auto& [cost, file] : costs) {
    const auto [load, number] = loads.extract(loads.begin()).value();
    share[file] = number == part->number;
    loads.emplace(load + cost, number);
  }
  return share;
}

JobJournals::JobJournals(const JobContext& job) : job_(job) {
  const std::string& manifest = job.paths.manifest();
  const auto lock = [&](Lock kind) {
    return job.options.is_dry_run ? std::nullopt : std::optional(kind);
  };
  if (const std::optional<Part>& part = job.options.part) {
    gate_.emplace(job.files, job.paths.journal(), lock(Lock::kShared));
    if (is_unfinished(job.files, manifest)) {
      fail_usage(
          "{}: holds a job that was begun without --part, as {} shows; finish it that way, or "
          "delete that journal",
          job.plan.artifact, job.paths.journal());
    }
    const std::string path = journal_path_for(manifest, *part);
    job.paths.check_path(job.files, path);
    job.paths.check_path(job.files, temporary_beside(path));
    journals_.emplace_back(job.files, path, lock(Lock::kExclusive));
    refuse_other_parts();
    return;
  }
  journals_.emplace_back(job.files, job.paths.journal(), lock(Lock::kExclusive));
  for (const Part& part : journalled_parts(job.files, manifest)) {
    journals_.emplace_front(job.files, journal_path_for(manifest, part), std::nullopt);
  }
}

// Their shares would overlap this one's.
void JobJournals::refuse_other_parts() const {
  const std::string& manifest = job_.paths.manifest();
  const Part own = job_.options.part.value_or(Part{});
  for (const Part& part : journalled_parts(job_.files, manifest)) {
    const std::string path = journal_path_for(manifest, part);
    const std::optional<JournalHead> head = Journal(job_.files, path, std::nullopt).head();
    if (part == own || !head || (part.count == own.count && head->plan == job_.identity)) continue;
    fail_usage(
        "{}: is of {}; repeat that command, finish it without --part, or delete the parts' "
        "journals",
        path,
        part.count == own.count ? "other options or another source"
                                : fmt::format("a job in {} parts, not {}", part.count, own.count));
  }
}

void JobJournals::settle_with_others() {
  // Of two that began together, at least one now sees the other.
  if (job_.options.part) refuse_other_parts();
  if (journals_.size() == 1) return;
  for (; journals_.size() > 1; journals_.pop_front()) {
    job_.files.remove(temporary_beside(journals_.front().path()));
    job_.files.remove(journals_.front().path());
  }
  job_.files.sync_directory(parent_path(job_.paths.manifest()));
}

}  // namespace kconv
