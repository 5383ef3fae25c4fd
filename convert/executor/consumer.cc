#include "convert/executor/consumer.h"

#include <algorithm>
#include <set>

#include "convert/executor/source_changes.h"
#include "convert/executor/zero_report.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Runs `task` on lanes that each have a buffer for a piece. It reports its progress in bytes.
void run_buffered(
    const JobContext& job, size_t count, std::string_view activity, uint64_t total_bytes,
    const std::function<void(size_t, const StreamBuffer&, std::atomic<uint64_t>&)>& task) {
  std::vector<std::unique_ptr<StreamBuffer>> buffers(job.budget.lanes);
  std::atomic<uint64_t> done_bytes = 0;
  const auto work = [&](size_t lane, size_t index) {
    if (!buffers[lane]) {
      buffers[lane] = std::make_unique<StreamBuffer>(job.budget.output_bytes + kStreamAlignment);
    }
    task(index, *buffers[lane], done_bytes);
  };
  run_lanes(buffers.size(), count, job.options.supervision, work, [&] {
    if (total_bytes != 0) job.options.supervision.report({activity, done_bytes, total_bytes});
  });
}

}  // namespace

Consumer::Consumer(const JobContext& job, const JobState& state)
    : job_(job),
      state_(state),
      consumption_(*job.options.consumption),
      is_read_back_(job.plan.pieces.size()) {
  std::vector<bool> is_of_shard(job.plan.pieces.size());
  for (const Shard& shard : consumption_.shards) {
    if (shard.reason_to_keep.empty()) waiting_.push_back(&shard);
    for (const uint32_t piece : shard.pieces) is_of_shard[piece] = true;
  }
  for (uint32_t piece = 0; piece < is_of_shard.size(); ++piece) {
    if (!is_of_shard[piece]) other_pieces_.push_back(piece);
  }
}

void Consumer::prepare() {
  std::vector<const Shard*> unchecked;
  for (const Shard& shard : consumption_.shards) {
    if (shard.pieces.empty() || shard.input->status.is_consumed) continue;
    if (!consumption_.source.has_remains(*shard.input)) unchecked.push_back(&shard);
  }
  std::vector<uint64_t> header_bytes(job_.plan.source.inputs().size(), UINT64_MAX);
  job_.plan.source.for_each_tensor([&](const std::string&, std::string_view, const Shape&,
                                       const Extent& data) {
    header_bytes[data.input->index] = std::min(header_bytes[data.input->index], data.offset_bytes);
  });

  // Remains are saved only of a shard that has passed, so no rerun hashes it again.
  uint64_t total_bytes = 0;
  for (const Shard* shard : unchecked) {
    total_bytes += shard->published ? shard->input->status.size_bytes : 0;
  }
  std::mutex mutex;
  std::vector<std::string> bad;
  run_buffered(job_, unchecked.size(), "checking the download", total_bytes,
               [&](size_t i, const StreamBuffer& buffer, std::atomic<uint64_t>& done) {
                 const InputFile& input = *unchecked[i]->input;
                 const auto advance = [&](uint64_t bytes) {
                   done += bytes;
                   job_.options.supervision.check();
                 };
                 const std::optional<PublishedFile>& published = unchecked[i]->published;
                 const bool is_good =
                     !published || has_published_hash(*input.file, *published, buffer, advance);
                 const std::lock_guard lock(mutex);
                 is_good ? consumption_.source.save_remains(input, header_bytes[input.index])
                         : bad.push_back(input.name);
               });
  if (bad.empty()) return;
  std::ranges::sort(bad);
  fail_input("{}: does not have the hash that it was published with; run {}",
             join_path(job_.plan.source.folder(), bad.front()),
             consumption_.download.command_for(bad));
}

// A shard with zeros that no hash vouches for stays, and so does any that shares a piece with it:
// those pieces could not otherwise be made again from a good copy.
std::vector<const Consumer::Shard*> Consumer::finished_shards() {
  std::set<uint32_t> suspects;
  for (const ZeroFinding& finding : describe_zeros(job_.plan.source, state_.zeros)) {
    suspects.insert(finding.source);
  }
  std::set<uint32_t> doubtful_pieces;
  for (const Shard& shard : consumption_.shards) {
    if (shard.published || !suspects.contains(shard.input->index)) continue;
    doubtful_pieces.insert(shard.pieces.begin(), shard.pieces.end());
  }
  std::vector<const Shard*> finished;
  std::erase_if(waiting_, [&](const Shard* shard) {
    if (!std::ranges::all_of(shard->pieces,
                             [&](uint32_t piece) { return state_.digests[piece].has_value(); })) {
      return false;
    }
    if (!shard->input->status.is_consumed &&
        std::ranges::any_of(shard->pieces,
                            [&](uint32_t piece) { return doubtful_pieces.contains(piece); })) {
      warnings_.push_back(
          shard->input->path +
          ": is kept, because of the zeros in the source; delete it once you have checked them");
    } else {
      finished.push_back(shard);
    }
    return true;
  });
  return finished;
}

void Consumer::read_back(std::span<const uint32_t> wanted, OutputSet* outputs) {
  const Plan& plan = job_.plan;
  std::vector<uint32_t> pieces;
  std::ranges::copy_if(wanted, std::back_inserter(pieces), [&](uint32_t piece) {
    return state_.digests[piece] && !is_read_back_[piece];
  });
  uint64_t total_bytes = 0;
  for (const uint32_t piece : pieces) total_bytes += plan.pieces[piece].size_bytes;
  const auto path_of = [&](uint32_t piece) {
    const auto file = std::ranges::upper_bound(plan.files, piece, {}, &PlannedFile::end_piece);
    const bool is_published = state_.files[file - plan.files.begin()] == FileState::kPublished;
    return is_published ? job_.paths.final_path(file->path) : job_.paths.temporary_path(file->path);
  };
  std::vector<uint8_t> is_wrong(pieces.size());
  run_buffered(
      job_, pieces.size(), "reading back", total_bytes,
      [&](size_t i, const StreamBuffer& buffer, std::atomic<uint64_t>& done) {
        const Piece& piece = plan.pieces[pieces[i]];
        const MutableBytes bytes = buffer.for_transfer(piece.offset_bytes, piece.size_bytes);
        job_.files.open(path_of(pieces[i]), Access::kRead)->stream_in(piece.offset_bytes, bytes);
        is_wrong[i] =
            hash_of(bytes) != state_.digests[pieces[i]].value_or(PieceDigest{}).output ? 1 : 0;
        done += bytes.size();
      });

  std::vector<uint32_t> wrong;
  for (size_t i = 0; i < pieces.size(); ++i) {
    is_read_back_[pieces[i]] = true;
    if (is_wrong[i] != 0) wrong.push_back(pieces[i]);
  }
  if (wrong.empty()) return;
  if (outputs != nullptr) outputs->take_back(wrong);
  fail_resource(
      "{}: does not hold what was written for \"{}\", so its source is kept; check the disk, then "
      "run {}",
      path_of(wrong.front()), plan.sections[plan.pieces[wrong.front()].section].name,
      outputs != nullptr ? "the same command again"
                         : "\"kconv verify --checksums --repair --source\"");
}

void Consumer::delete_finished_shards(OutputSet* outputs) {
  FileSystem& files = job_.files;
  read_back(other_pieces_, outputs);
  for (const Shard* shard : finished_shards()) {
    const InputFile& input = *shard->input;
    if (!input.status.is_consumed) {
      read_back(shard->pieces, outputs);
      const std::optional<FileStatus> now = files.status(input.path);
      if (!now || !now->same_file(input.status) || now->modified_ns != input.status.modified_ns) {
        refuse_changing(input);
      }
      if (!std::exchange(has_recorded_, true)) {
        consumption_.source.record_consumer({job_.identity, absolute_path(job_.plan.artifact)});
      }
      consumption_.source.release(input);
      deleted_.push_back(input.path);
    }
    // A kill may have left links to a file that is gone.
    for (const std::string& path : shard->paths) {
      files.remove(path);
      if (files.status(parent_path(path))) files.sync_directory(parent_path(path));
    }
  }
}

void Consumer::add_to(JobReport& report) const {
  report.deleted_shards = deleted_;
  report.warnings.insert(report.warnings.end(), warnings_.begin(), warnings_.end());
}

}  // namespace kconv
