#include "verify/comparison.h"

#include <algorithm>
#include <mutex>

#include "convert/executor/source_changes.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/sample.h"

namespace kconv {

SourceComparison::SourceComparison(FileSystem& files, const Plan& plan,
                                   const RecordedPieces& recorded, std::vector<Target> targets,
                                   const VerifyOptions& options)
    : files_(files),
      plan_(plan),
      recorded_(recorded),
      targets_(std::move(targets)),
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
  for (const PieceRun& run :
       cut_runs(plan_, budget_, plan_.files[targets_[target].file], is_wanted)) {
    tasks.push_back({target, run});
  }
}

std::vector<SourceComparison::Task> SourceComparison::choose_tasks(Verdict& verdict) const {
  const bool has_consumed = plan_.source.has_consumed();
  size_t count = 0;
  for (const Target& target : targets_) count += plan_.pieces_of(plan_.files[target.file]).size();
  const std::vector<bool> sample = choose_sample(count, options_.sample);
  verdict.comparable_count += count;
  std::vector<Task> tasks;
  size_t start = 0;
  for (uint32_t i = 0; i < targets_.size(); ++i) {
    const PlannedFile& file = plan_.files[targets_[i].file];
    const auto is_wanted = [&](uint32_t piece) {
      return (sample[start + piece - file.first_piece] ||
              (options_.repairs && targets_[i].form != Target::Form::kPlain)) &&
             (!has_consumed || consumed_input(plan_, plan_.pieces[piece]) == nullptr);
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

Difference::Cause SourceComparison::cause_of(uint32_t piece, const PieceDigest& made) const {
  using enum Difference::Cause;
  const RecordedPieces::Hashes* hashes = recorded_.find(piece);
  if (hashes == nullptr) return kUnrecorded;
  if (hashes->output == made.output) return kDamage;
  if (!hashes->has_same_parameters) return kOtherParameters;
  return hashes->source == made.source ? kMiswritten : kOtherSource;
}

std::vector<Difference> SourceComparison::run(Verdict& verdict) {
  std::vector<Task> tasks = choose_tasks(verdict);
  if (options_.repairs && options_.checksums) tasks = keep_failing(tasks);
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
           const Difference::Cause cause = cause_of(task.run.first + i, digests[i]);
           const bool is_same =
               found && std::memcmp(&made[at], &(*found)[at], pieces[i].size_bytes) == 0;
           if (is_same &&
               (cause == Difference::Cause::kDamage || cause == Difference::Cause::kUnrecorded)) {
             continue;
           }
           const std::lock_guard lock(mutex);
           differences.push_back({task.target, task.run.first + i, cause, digests[i]});
         }
       });
  std::ranges::sort(differences, {},
                    [](const Difference& one) { return std::pair(one.target, one.piece); });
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
  } else if (difference.cause == Difference::Cause::kOtherParameters) {
    cause =
        what + " was made with another config, tokenizer, importance matrix or version of kconv";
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
