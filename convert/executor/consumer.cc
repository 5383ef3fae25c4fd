#include "convert/executor/consumer.h"

#include <algorithm>

#include "convert/executor/source_changes.h"
#include "convert/executor/source_check.h"
#include "convert/executor/zero_report.h"
#include "convert/layout.h"
#include "convert/version.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

Consumer::Consumer(const JobContext& job, JobState& state)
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

// Two jobs that each deleted a part of one source could not be finished. A shard that has another
// name outlasts both.
void Consumer::lock_shards() const {
  for (const Shard* shard : waiting_) {
    const InputFile& input = *shard->input;
    if (input.status.is_consumed) continue;
    if (input.status.names == 1 && !input.file->try_lock(Lock::kExclusive)) {
      fail_resource("{}: another kconv is consuming it; wait for that, and convert its output",
                    input.path);
    }
    expect_in_place(input);
  }
}

void Consumer::expect_in_place(const InputFile& input) const {
  const std::optional<FileStatus> now = job_.files.status(input.path);
  if (!now || !now->same_file(input.status) || now->modified_ns != input.status.modified_ns) {
    refuse_changing(input);
  }
}

void Consumer::prepare() {
  lock_shards();
  if (consumption_.deletes()) {
    check_own_source(job_);
    check_source(job_, state_);
  }
  const bool is_suspect = !suspect_zeros(job_, state_.findings.zeros).empty();
  state_.keeps_source = is_suspect || !consumption_.deletes();
  if (!state_.keeps_source) {
    save_remains();
    return;
  }
  if (consumption_.deletes()) {
    warnings_.push_back(job_.plan.source.folder() +
                        ": its shards are kept, because of those zeros; delete them once you have "
                        "checked");
  }
  std::erase_if(waiting_, [](const Shard* shard) { return !shard->input->status.is_consumed; });
}

void Consumer::save_remains() const {
  const PlanSource& source = job_.plan.source;
  std::vector<uint64_t> header_bytes(source.inputs().size(), UINT64_MAX);
  source.for_each_tensor([&](const std::string&, std::string_view, const Shape&,
                             const Extent& data) {
    header_bytes[data.input->index] = std::min(header_bytes[data.input->index], data.offset_bytes);
  });
  for (const Shard* shard : waiting_) {
    const InputFile& input = *shard->input;
    if (input.status.is_consumed || consumption_.source.has_remains(input)) continue;
    job_.options.supervision.check();
    consumption_.source.save_remains(input, header_bytes[input.index]);
    require(consumption_.source.has_remains(input));
  }
  const std::string layout = layout_path(consumption_.source.folder());
  if (!job_.is_only_copy || !job_.files.status(layout)) save_layout(job_.files, layout, job_.plan);
}

std::vector<const Consumer::Shard*> Consumer::finished_shards() {
  std::vector<const Shard*> finished;
  std::erase_if(waiting_, [&](const Shard* shard) {
    const bool is_finished = std::ranges::all_of(
        shard->pieces, [&](uint32_t piece) { return state_.digests[piece].has_value(); });
    if (is_finished) finished.push_back(shard);
    return is_finished;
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
  std::vector<std::unique_ptr<StreamBuffer>> buffers(job_.budget.lanes);
  std::atomic<uint64_t> done_bytes = 0;
  const auto compare = [&](size_t lane, size_t i) {
    if (!buffers[lane]) {
      buffers[lane] = std::make_unique<StreamBuffer>(job_.budget.output_bytes + kStreamAlignment);
    }
    const Piece& piece = plan.pieces[pieces[i]];
    const MutableBytes bytes = buffers[lane]->for_transfer(piece.offset_bytes, piece.size_bytes);
    job_.files.open(path_of(pieces[i]), Access::kRead)->stream_in(piece.offset_bytes, bytes);
    is_wrong[i] =
        hash_of(bytes) != state_.digests[pieces[i]].value_or(PieceDigest{}).output ? 1 : 0;
    done_bytes += bytes.size();
  };
  const Supervision& supervision = job_.options.supervision;
  run_lanes(buffers.size(), pieces.size(), supervision, compare, [&] {
    if (total_bytes != 0) supervision.report({"reading back", done_bytes, total_bytes});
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

// The record comes first, since a kill may follow the deletion at once. It is withdrawn if the
// filesystem turns out to forbid that.
bool Consumer::delete_shard(const Shard& shard) {
  FileSystem& files = job_.files;
  const InputFile& input = *shard.input;
  expect_in_place(input);
  const std::string& folder = consumption_.source.folder();
  const bool is_first = !job_.is_only_copy && deleted_.empty();
  if (is_first) {
    write_consumer(files, folder,
                   {job_.identity, absolute_path(job_.plan.artifact), std::string(this_version())});
  }
  try {
    files.remove(shard.paths.front());
  } catch (const Error& error) {
    if (!files.status(input.path)) throw;
    if (is_first) remove_consumer(files, folder);
    warnings_.emplace_back(error.what());
    return false;
  }
  consumption_.source.release(input);
  deleted_.push_back(input.path);
  return true;
}

void Consumer::delete_finished_shards(OutputSet* outputs) {
  FileSystem& files = job_.files;
  if (!state_.keeps_source) read_back(other_pieces_, outputs);
  for (const Shard* shard : finished_shards()) {
    if (!shard->input->status.is_consumed) {
      read_back(shard->pieces, outputs);
      if (!delete_shard(*shard)) continue;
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
