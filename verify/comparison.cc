#include "verify/comparison.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "convert/executor/source_changes.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/sample.h"

namespace kconv {
namespace {

// Whether both were measured, and differ by more than the order of a sum explains.
bool disagree(double recorded, double made) {
  return recorded != 0 && made != 0 && std::abs(recorded - made) > 1e-4 * made;
}

// Whether a piece that was made in another way was also made of other values, or with another
// importance matrix.
bool had_other_input(const Plan& plan, const Section& section,
                     const RecordedPieces::Hashes& recorded, const Distortion& made) {
  if (section.is_lossless() && recorded.energy == 0) return true;
  // A head's importance may be kconv's own estimate.
  const bool is_calibrated = plan.source.imatrix != nullptr && section.name.starts_with("blk.");
  return disagree(recorded.energy, made.energy) ||
         (is_calibrated && disagree(recorded.weighted_energy, made.weighted_energy));
}

}  // namespace

SourceComparison::SourceComparison(FileSystem& files, const Plan& plan,
                                   const RecordedPieces& recorded, std::vector<Target> targets,
                                   SourceShards& shards, const VerifyOptions& options)
    : files_(files),
      plan_(plan),
      recorded_(recorded),
      targets_(std::move(targets)),
      shards_(shards),
      options_(options),
      // What is held already is no reason to refuse a check.
      budget_(divide_memory(
          files, plan,
          {.threads = options.threads, .max_memory_bytes = kGiB / 2, .max_buffer_bytes = kGiB / 8},
          0)),
      buffers_(budget_.lanes) {
  for (Target& target : targets_) examine(target);
}

void SourceComparison::examine(Target& target) const {
  const PlannedFile& file = plan_.files[target.file];
  const std::optional<FileStatus> status = files_.status(target.path);
  target.found_bytes = status.value_or(FileStatus{}).size_bytes;
  // A spine is the same with its hole and without.
  const bool is_spine =
      plan_.origin.resident_sample != Hash{} && file.is_entry && file.path.ends_with(".gguf");
  if (status && (target.found_bytes == file.length_bytes() ||
                 (is_spine && file.hole_bytes == 0 && target.found_bytes > file.size_bytes))) {
    if (target.found_bytes == file.size_bytes || options_.sample != 0) return;
    target.data_in_hole = find_data_in_hole(*files_.open(target.path, Access::kRead),
                                            file.size_bytes, options_.supervision);
    return;
  }
  const bool is_recoded = plan_.experts && plan_.experts->accepts_size(target.found_bytes);
  target.form = is_recoded ? Target::Form::kRecoded : Target::Form::kMisfit;
}

void SourceComparison::add_tasks(uint32_t target, const std::function<bool(uint32_t)>& is_wanted,
                                 std::vector<Task>& tasks) const {
  // A run that a short file ends in cannot be read, although its first pieces may be right.
  const size_t most_pieces = targets_[target].form == Target::Form::kMisfit ? 1 : SIZE_MAX;
  for (const PieceRun& run :
       cut_runs(plan_, budget_, plan_.files[targets_[target].file], is_wanted, most_pieces)) {
    tasks.push_back({target, run});
  }
}

std::vector<SourceComparison::Task> SourceComparison::choose_tasks(Verdict& verdict) const {
  size_t count = 0;
  for (const Target& target : targets_) count += plan_.pieces_of(plan_.files[target.file]).size();
  const std::vector<bool> sample = choose_sample(count, options_.sample);
  verdict.comparable_count += count;
  std::vector<Task> tasks;
  size_t start = 0;
  for (uint32_t i = 0; i < targets_.size(); ++i) {
    const PlannedFile& file = plan_.files[targets_[i].file];
    const auto is_wanted = [&](uint32_t piece) {
      return sample[start + piece - file.first_piece] ||
             (options_.repairs && targets_[i].form != Target::Form::kPlain);
    };
    if (options_.repairs || targets_[i].form != Target::Form::kMisfit) {
      add_tasks(i, is_wanted, tasks);
    }
    start += plan_.pieces_of(file).size();
  }
  return tasks;
}

void SourceComparison::run_tasks(std::span<const Task> tasks, std::string_view activity,
                                 const std::function<void(size_t, const Task&)>& work) const {
  const auto size_of = [&](const Task& task) {
    const Piece& last = plan_.pieces[task.run.first + task.run.count - 1];
    return last.offset_bytes + last.size_bytes - plan_.pieces[task.run.first].offset_bytes;
  };
  uint64_t total_bytes = 0;
  for (const Task& task : tasks) total_bytes += size_of(task);
  std::atomic<uint64_t> done_bytes = 0;
  const auto carry = [&](size_t lane, size_t index) {
    work(lane, tasks[index]);
    done_bytes += size_of(tasks[index]);
  };
  run_lanes(budget_.lanes, tasks.size(), options_.supervision, carry,
            [&] { options_.supervision.report({activity, done_bytes, total_bytes}); });
}

void SourceComparison::make(std::span<const Task> tasks, std::string_view activity,
                            const Use& use) {
  ComputePool pool(budget_.threads, places_for_lanes(plan_, budget_));
  std::vector<std::unique_ptr<PieceMaker>> makers(budget_.lanes);
  run_tasks(tasks, activity, [&](size_t lane, const Task& task) {
    if (!makers[lane]) {
      makers[lane] = std::make_unique<PieceMaker>(plan_, budget_, pool, options_.supervision);
    }
    const Bytes made = makers[lane]->make(task.run);
    use(lane, task, made, makers[lane]->digests());
  });
}

// Empty if the file does not have those bytes, or cannot give them.
std::optional<Bytes> SourceComparison::read(size_t lane, const Target& target, const Piece& first,
                                            const Piece& last) {
  const bool is_recoded = target.form == Target::Form::kRecoded;
  const uint64_t size_bytes = last.offset_bytes + last.size_bytes - first.offset_bytes;
  const uint64_t image_bytes = is_recoded ? plan_.files[target.file].size_bytes : 0;
  if (!is_recoded && first.offset_bytes + size_bytes > target.found_bytes) return std::nullopt;
  const uint64_t capacity = std::max(budget_.output_bytes + kStreamAlignment, image_bytes);
  std::unique_ptr<StreamBuffer>& buffer = buffers_[lane];
  if (!buffer || buffer->bytes().size() < capacity) {
    buffer = std::make_unique<StreamBuffer>(capacity);
  }
  const std::unique_ptr<File> file = files_.open(target.path, Access::kRead);
  try {
    if (!is_recoded) {
      const MutableBytes bytes = buffer->for_transfer(first.offset_bytes, size_bytes);
      file->stream_in(first.offset_bytes, bytes);
      return bytes;
    }
    file->stream_in(0, buffer->bytes().first(target.found_bytes));
    expand_if_recoded(buffer->bytes().first(image_bytes), target.found_bytes, target.path);
    return buffer->bytes().subspan(first.offset_bytes, size_bytes);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A task for each piece that lacks its recorded hash.
std::vector<SourceComparison::Task> SourceComparison::keep_failing(std::span<const Task> tasks) {
  std::mutex mutex;
  std::vector<Task> failing;
  run_tasks(tasks, "checking", [&](size_t lane, const Task& task) {
    const std::span<const Piece> pieces =
        std::span(plan_.pieces).subspan(task.run.first, task.run.count);
    const std::optional<Bytes> found =
        read(lane, targets_[task.target], pieces.front(), pieces.back());
    for (uint32_t i = 0; i < pieces.size(); ++i) {
      const RecordedPieces::Hashes* hashes = recorded_.find(task.run.first + i);
      const uint64_t at = pieces[i].offset_bytes - pieces.front().offset_bytes;
      if (found && hashes != nullptr &&
          hashes->output == hash_of(found->subspan(at, pieces[i].size_bytes))) {
        continue;
      }
      const std::lock_guard lock(mutex);
      failing.push_back({task.target, {task.run.first + i, 1}});
    }
  });
  return failing;
}

bool SourceComparison::has_source(const Piece& piece) const {
  return consumed_input(plan_, piece) == nullptr && !shards_.has_damage_in(reads_of(plan_, piece));
}

void SourceComparison::check_shards(std::span<const Task> tasks) {
  std::set<uint32_t> read;
  for (const Task& task : tasks) {
    for (const Piece& piece : task.run.pieces(plan_)) {
      for (const Extent& extent : reads_of(plan_, piece)) read.insert(extent.input->index);
    }
  }
  shards_.check(read);
}

std::vector<SourceComparison::Task> SourceComparison::keep_with_source(
    std::span<const Task> tasks) const {
  std::vector<Task> kept;
  for (const Task& task : tasks) {
    bool starts_run = true;
    for (uint32_t piece = task.run.first; piece < task.run.first + task.run.count; ++piece) {
      const bool is_kept = has_source(plan_.pieces[piece]);
      if (is_kept && starts_run) kept.push_back({task.target, {piece, 0}});
      if (is_kept) ++kept.back().run.count;
      starts_run = !is_kept;
    }
  }
  return kept;
}

// Empty if the piece is right. `found` is the hash of what the file holds.
std::optional<Difference::Cause> SourceComparison::cause_of(
    uint32_t piece, const PieceDigest& made, const std::optional<Hash>& found) const {
  using enum Difference::Cause;
  using enum RecordedPieces::Making;
  const RecordedPieces::Hashes* recorded = recorded_.find(piece);
  if (recorded == nullptr || recorded->output == made.output) {
    if (found == made.output) return std::nullopt;
    return recorded == nullptr ? kUnrecorded : kDamage;
  }
  const bool has_same_source = recorded->source == made.source;
  const bool is_intact = found == recorded->output;
  if (recorded->making != kOther) {
    if (!has_same_source) return kOtherSource;
    if (recorded->making == kSame) return kMiswritten;
    return is_intact ? std::nullopt : std::optional(kDamageOfEarlierEncoder);
  }
  if (!is_intact) return kDamageOfOtherParameters;
  const Section& section = plan_.sections[plan_.pieces[piece].section];
  const bool has_other_values =
      section.is_tensor &&
      (!has_same_source || had_other_input(plan_, section, *recorded, made.distortion));
  return has_other_values ? kOtherParameters : kInDoubt;
}

std::vector<Difference> SourceComparison::run(Verdict& verdict) {
  std::vector<Task> tasks = choose_tasks(verdict);
  // --force also mends what is intact but was made from other bytes.
  if (options_.repairs && options_.checksums && !options_.force) tasks = keep_failing(tasks);
  if (options_.sample != 0 && options_.checksums) shards_.check_all();
  if (shards_.are_checked_first()) check_shards(tasks);
  if (shards_.has_damage() || plan_.source.has_consumed()) tasks = keep_with_source(tasks);
  for (const Task& task : tasks) verdict.compared_count += task.run.count;
  std::mutex mutex;
  std::vector<Difference> differences;
  make(tasks, "comparing",
       [&](size_t lane, const Task& task, Bytes made, std::span<const PieceDigest> digests) {
         const std::span<const Piece> pieces =
             std::span(plan_.pieces).subspan(task.run.first, task.run.count);
         const std::optional<Bytes> found =
             read(lane, targets_[task.target], pieces.front(), pieces.back());
         for (uint32_t i = 0; i < pieces.size(); ++i) {
           const uint64_t at = pieces[i].offset_bytes - pieces.front().offset_bytes;
           std::optional<Hash> held;
           if (found) {
             const Bytes own = found->subspan(at, pieces[i].size_bytes);
             const bool is_same = std::memcmp(&made[at], own.data(), own.size()) == 0;
             held = is_same ? digests[i].output : hash_of(own);
           }
           if (const auto cause = cause_of(task.run.first + i, digests[i], held)) {
             const std::lock_guard lock(mutex);
             differences.push_back({task.target, task.run.first + i, *cause, digests[i]});
           }
         }
       });
  std::ranges::sort(differences, {},
                    [](const Difference& one) { return std::pair(one.target, one.piece); });
  std::vector<Task> differing;
  for (const Difference& one : differences) {
    if (one.cause != Difference::Cause::kInDoubt) differing.push_back({one.target, {one.piece, 1}});
  }
  check_shards(differing);
  return differences;
}

Problem SourceComparison::problem_for(const Difference& difference) const {
  const Piece& piece = plan_.pieces[difference.piece];
  const Section& section = plan_.sections[piece.section];
  const std::string what =
      section.is_tensor ? fmt::format("tensor \"{}\"", section.name) : "its " + section.name;
  ProblemKind kind = ProblemKind::kOtherSource;
  std::string cause;
  if (difference.cause == Difference::Cause::kOtherSource) {
    cause = fmt::format("{} was made from other bytes than are now in or beside {}", what,
                        section.tensor->origin(piece.tile.first_row));
  } else if (difference.cause == Difference::Cause::kOtherParameters ||
             difference.cause == Difference::Cause::kInDoubt) {
    cause = what +
            " was made from another source or importance matrix, or by a kconv that read this one "
            "otherwise; convert the model again";
  } else if (difference.cause == Difference::Cause::kDamageOfOtherParameters) {
    kind = ProblemKind::kBadChecksum;
    cause = fmt::format(
        "wrong checksum for {}, first in bytes {} to {}, which this kconv and source do not make "
        "again; convert the model again",
        what, piece.offset_bytes, piece.offset_bytes + piece.size_bytes);
  } else {
    kind = ProblemKind::kDiffers;
    cause = fmt::format("{} differs from what the source gives, first in bytes {} to {}", what,
                        piece.offset_bytes, piece.offset_bytes + piece.size_bytes);
  }
  Problem problem = problem_with(kind, targets_[difference.target].path, cause);
  if (section.is_tensor) problem.tensor = section.name;
  return problem;
}

}  // namespace kconv
