#include "verify/repair.h"

#include <algorithm>

#include "convert/executor/only_copy.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "verify/checksums.h"

namespace kconv {
namespace {

bool may_mend(const Difference& difference, bool force) {
  using enum Difference::Cause;
  return difference.cause == kDamage || difference.cause == kMiswritten ||
         difference.cause == kDamageOfEarlierEncoder ||
         (force && (difference.cause == kOtherSource || difference.cause == kUnrecorded));
}

class FileRepair {
 public:
  FileRepair(FileSystem& files, SourceComparison& comparison, uint32_t index,
             std::span<const Difference> own)
      : files_(files),
        comparison_(comparison),
        index_(index),
        target_(comparison.targets()[index]),
        planned_(comparison.plan().files[target_.file]),
        own_(own) {}

  // A file that changes its length is of use only if all of it can be made right.
  bool is_possible(bool force) const {
    // A piece that is in doubt is kept as it is.
    const auto ends_right = [&](const Difference& one) {
      return may_mend(one, force) || one.cause == Difference::Cause::kInDoubt;
    };
    return target_.form == Target::Form::kPlain ||
           (std::ranges::all_of(own_, ends_right) &&
            std::ranges::all_of(comparison_.plan().pieces_of(planned_),
                                [&](const Piece& piece) { return comparison_.has_source(piece); }));
  }

  void run(bool force) {
    refuse_if_input();
    const std::string temporary = temporary_beside(target_.path);
    std::optional<FileStatus> old = files_.status(target_.path);
    // A repair that was stopped may have moved it there.
    if (!old && target_.form != Target::Form::kPlain) old = files_.status(temporary);
    const std::unique_ptr<File> file = open(temporary);
    std::map<uint32_t, Hash> wanted;
    for (const Difference& one : own_) {
      if (may_mend(one, force)) wanted.emplace(one.piece, one.made.output);
    }
    std::vector<SourceComparison::Task> tasks;
    comparison_.add_tasks(
        index_,
        [&](uint32_t piece) {
          return target_.form == Target::Form::kRecoded || wanted.contains(piece);
        },
        tasks);
    comparison_.make(
        tasks, "repairing",
        [&](size_t, const SourceComparison::Task& task, Bytes bytes,
            std::span<const PieceDigest> digests) {
          for (uint32_t i = 0; i < digests.size(); ++i) {
            const auto first_made = wanted.find(task.run.first + i);
            if (first_made == wanted.end() || first_made->second == digests[i].output) {
              continue;
            }
            fail_input(
                "{}: gave other bytes on a second reading; check that nothing writes "
                "to it, and the disk and memory",
                comparison_.plan().source.folder());
          }
          file->write(comparison_.plan().pieces[task.run.first].offset_bytes, bytes);
        });
    const std::vector<uint8_t> zeros(target_.data_in_hole.empty() ? 0 : kHoleStepBytes);
    for (const uint64_t at : target_.data_in_hole) {
      file->write(at, std::span(zeros).first(std::min(kHoleStepBytes, target_.found_bytes - at)));
    }
    file->sync();
    if (target_.form == Target::Form::kPlain) return;
    if (old) {
      files_.copy_attributes(
          {.modified_ns = file->status().modified_ns, .permissions = old->permissions}, temporary);
    }
    files_.rename(temporary, target_.path);
    files_.sync_directory(parent_path(target_.path));
  }

 private:
  void refuse_if_input() const {
    const std::optional<FileStatus> status = files_.status(target_.path);
    for (const InputFile* input : comparison_.plan().source.inputs()) {
      if (!status || !status->same_file(input->status)) continue;
      fail_usage("{}: is the same file as the input {}; name the source that it was made from",
                 target_.path, input->path);
    }
  }

  void copy_into(File& copy) const {
    const std::unique_ptr<File> original = files_.open(target_.path, Access::kRead);
    const uint64_t end = std::min(target_.found_bytes, planned_.size_bytes);
    std::vector<uint8_t> part;
    for (uint64_t at = 0; at < end; at += part.size()) {
      part.resize(std::min(kMiB, end - at));
      original->read(at, part);
      copy.write(at, part);
    }
  }

  // One that is cut short keeps its good pieces, but not its name while it has its full length.
  // If some of them cannot be made again, it stays where the next repair would look for it.
  std::unique_ptr<File> open(const std::string& temporary) const {
    if (target_.form == Target::Form::kPlain) return files_.open(target_.path, Access::kUpdate);
    const bool keeps_pieces = target_.form == Target::Form::kMisfit && target_.found_bytes != 0;
    const bool moves = keeps_pieces && std::ranges::count(own_, Difference::Cause::kInDoubt,
                                                          &Difference::cause) == 0;
    files_.make_directories(parent_path(target_.path));
    if (moves) {
      files_.open(target_.path, Access::kUpdate);  // one that is read-only keeps its name
      files_.rename(target_.path, temporary);
      files_.sync_directory(parent_path(temporary));
    }
    std::unique_ptr<File> file = files_.open(temporary, moves ? Access::kUpdate : Access::kCreate);
    if (keeps_pieces && !moves) copy_into(*file);
    file->extend(planned_.size_bytes);
    file->extend(planned_.length_bytes());
    return file;
  }

  FileSystem& files_;
  SourceComparison& comparison_;
  uint32_t index_;
  const Target& target_;
  const PlannedFile& planned_;
  std::span<const Difference> own_;
};

}  // namespace

std::vector<bool> repair(FileSystem& files, SourceComparison& comparison,
                         std::span<const Difference> differences, bool force, Verdict& verdict) {
  std::vector<bool> is_mended(differences.size());
  std::vector<FileRepair> repairs;
  std::map<uint32_t, PieceDigest> new_digests;
  for (uint32_t index = 0; index < comparison.targets().size(); ++index) {
    const Target& target = comparison.targets()[index];
    const std::span<const Difference> own =
        std::ranges::equal_range(differences, index, {}, &Difference::target);
    const FileRepair file(files, comparison, index, own);
    const bool has_work =
        target.form == Target::Form::kMisfit || !target.data_in_hole.empty() ||
        std::ranges::any_of(own, [&](const Difference& one) { return may_mend(one, force); });
    if (!has_work || !file.is_possible(force)) continue;
    const auto needs_force = [&](const Difference& one) {
      return may_mend(one, force) && !may_mend(one, false);
    };
    // The source that was consumed may have had a bad shard, and now have that one anew.
    if (std::ranges::any_of(own, needs_force) && !comparison.plan().source.has_consumed()) {
      refuse_if_only_copy(files, target.path, "leave out --force to mend only its damage");
    }
    repairs.push_back(file);
    if (target.form == Target::Form::kMisfit) {
      verdict.repaired.push_back(problem_with(
          target.found_bytes == 0 ? ProblemKind::kMissing : ProblemKind::kWrongSize, target.path,
          target.found_bytes == 0 ? "was missing or empty"
                                  : fmt::format("had {} bytes", target.found_bytes)));
    }
    for (const Difference& one : own) {
      if (!may_mend(one, force)) continue;
      is_mended[&one - differences.data()] = true;
      if (one.cause != Difference::Cause::kDamage && one.cause != Difference::Cause::kUnrecorded) {
        new_digests.emplace(one.piece, one.made);
      }
    }
  }
  // The manifest goes first, so that after a crash the pieces that are left look like any damage.
  if (!new_digests.empty()) comparison.recorded().replace(new_digests, comparison.supervision());
  for (FileRepair& file : repairs) file.run(force);
  return is_mended;
}

}  // namespace kconv
