#include "convert/executor/output_set.h"

#include <algorithm>

#include "convert/executor/source_changes.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Of every final name and temporary of the selected files.
std::set<std::string> folders_of(const JobContext& job) {
  std::set<std::string> folders{job.plan.root()};
  for (const Home& home : job.plan.homes) folders.insert(job.paths.final_path(home.name));
  for (const PlannedFile& file : job.plan.files) {
    if (!file.is_selected) continue;
    folders.insert({parent_path(job.paths.final_path(file.path)),
                    parent_path(job.paths.temporary_path(file.path))});
  }
  return folders;
}

// What the survey saw is about to be recorded, and an earlier run may have died between making a
// file or a folder and syncing its name.
void sync_names(const JobContext& job, std::set<std::string> folders) {
  folders.insert(parent_path(job.paths.manifest()));
  std::set<std::string> seen;
  for (std::string folder : folders) {
    for (; seen.insert(folder).second; folder = parent_path(folder)) {
      if (job.files.is_writable(folder)) job.files.sync_directory(folder);
    }
  }
}

}  // namespace

OutputSet::OutputSet(const JobContext& job, JobState& state, JobJournals& journals)
    : job_(job), state_(state), journal_(journals.own()) {
  const std::set<std::string> folders = folders_of(job);
  sync_names(job, folders);
  restart_journal();
  journals.settle_with_others();
  clear_temporaries();
  for (const std::string& folder : folders) job.files.make_directories(folder);
  recall_files();
}

void OutputSet::restart_journal() {
  const Plan& plan = job_.plan;
  JournalHead head{plan.stage,          job_.identity,      state_.may_replace, plan.is_in_place,
                   source_stamps(plan), state_.stale_files, plan.options};
  for (size_t i = 0; i < state_.files.size(); ++i) {
    if (plan.files[i].is_selected || state_.files[i] == FileState::kPublished) {
      head.files.push_back(plan.files[i].path);
    }
  }
  head.artifact = relative_path(plan.artifact, parent_path(job_.paths.manifest()));
  head.follows_replacement = state_.follows_replacement;
  journal_.restart(head);
  for (size_t i = 0; i < state_.digests.size(); ++i) {
    if (const std::optional<PieceDigest>& digest = state_.digests[i]) {
      journal_.add_piece(i, *digest);
    }
  }
  for (size_t i = 0; i < state_.files.size(); ++i) {
    if (state_.files[i] != FileState::kPublished && state_.files[i] != FileState::kRecalled) {
      continue;
    }
    journal_.add_published(i, state_.modified_ns[i]);
  }
  for (const SourceRange& range : state_.findings.zeros) journal_.add_zeros(range);
  for (const uint32_t input : state_.findings.checked) journal_.add_checked(input);
  record_findings();
  journal_.commit();
}

void OutputSet::clear_temporaries() const {
  const bool is_part = job_.options.part.has_value();
  for (size_t i = 0; i < state_.files.size(); ++i) {
    if (state_.files[i] == FileState::kStarted || (is_part && !job_.share[i])) continue;
    job_.files.remove(job_.paths.temporary_path(job_.plan.files[i].path));
  }
  for (const std::string& name : state_.stale_files) {
    const std::string path = job_.paths.temporary_path(name);
    const std::optional<FileStatus> status = job_.files.status(path);
    if (status && !is_part && !job_.paths.is_input(*status)) job_.files.remove(path);
  }
}

// A file that is to be written again loses its final name first.
void OutputSet::recall_files() {
  for (size_t i = 0; i < state_.files.size(); ++i) {
    if (state_.files[i] != FileState::kRecalled || !job_.share[i]) continue;
    const std::string path = job_.paths.final_path(job_.plan.files[i].path);
    job_.files.rename(path, job_.paths.temporary_path(job_.plan.files[i].path));
    job_.files.sync_directory(parent_path(path));
    state_.files[i] = FileState::kStarted;
  }
}

std::shared_ptr<File> OutputSet::open(uint32_t file) {
  const std::lock_guard lock(mutex_);
  if (const auto found = open_files_.find(file); found != open_files_.end()) return found->second;
  const PlannedFile& planned = job_.plan.files[file];
  const bool is_new = state_.files[file] == FileState::kUnstarted;
  std::shared_ptr<File> opened = job_.files.open(job_.paths.temporary_path(planned.path),
                                                 is_new ? Access::kCreate : Access::kUpdate);
  if (is_new) {
    // The space for its end may be what deleting the source has yet to free.
    const bool reserves = job_.options.consumption == nullptr;
    if (reserves) opened->reserve(planned.size_bytes);
    if (!reserves || planned.hole_bytes != 0) opened->extend(planned.length_bytes());
    unsynced_folders_.insert(parent_path(job_.paths.temporary_path(planned.path)));
  }
  state_.files[file] = FileState::kStarted;
  open_files_.emplace(file, opened);
  return opened;
}

void OutputSet::write(uint32_t file, uint32_t first_piece, Bytes data,
                      std::span<const PieceDigest> digests) {
  open(file)->stream_out(job_.plan.pieces[first_piece].offset_bytes, data);
  std::unique_lock lock(mutex_);
  for (uint32_t i = 0; i < digests.size(); ++i) {
    uncommitted_.push_back({file, first_piece + i, digests[i]});
  }
  if (open_files_.size() < kMostOpenFiles) return;
  lock.unlock();
  commit();
}

// A small file may be edited once it has been copied.
void OutputSet::check_source_unchanged(std::span<const Written> written) const {
  const Plan& plan = job_.plan;
  std::vector<const InputFile*> inputs = plan.source.bulk_inputs();
  for (const Written& one : written) {
    const Piece& piece = plan.pieces[one.piece];
    if (plan.sections[piece.section].is_tensor) continue;
    for (const Extent& read : reads_of(plan, piece)) inputs.push_back(read.input);
  }
  for (const InputFile* input : inputs) {
    const FileStatus now = input->file->status();
    if (now.size_bytes != input->status.size_bytes ||
        now.modified_ns != input->status.modified_ns) {
      refuse_changing(*input);
    }
  }
}

void OutputSet::record_findings() {
  for (const SourceRange& range : zeros_.take()) {
    journal_.add_zeros(state_.findings.zeros.emplace_back(range));
  }
  for (const uint32_t input : job_.downloads.passed()) {
    if (state_.findings.checked.insert(input).second) journal_.add_checked(input);
  }
}

std::vector<SourceRange> OutputSet::committed_zeros() {
  const std::lock_guard commit_lock(commit_mutex_);
  return state_.findings.zeros;
}

void OutputSet::commit() {
  const std::lock_guard commit_lock(commit_mutex_);
  std::vector<Written> written;
  std::map<uint32_t, std::shared_ptr<File>> touched;
  std::set<std::string> folders;
  {
    const std::lock_guard lock(mutex_);
    const auto is_recorded = [&](uint32_t input) {
      return state_.findings.checked.contains(input);
    };
    if (uncommitted_.empty() && std::ranges::all_of(job_.downloads.passed(), is_recorded)) return;
    written.swap(uncommitted_);
    folders.swap(unsynced_folders_);
    for (const Written& piece : written) touched.emplace(piece.file, open_files_.at(piece.file));
  }
  // After a failed sync the next one can succeed although the data is gone, so none is trusted.
  if (std::exchange(has_failed_, true)) return;
  for (const auto& [index, file] : touched) file->sync();
  // Or a power cut could bring back an older temporary of the same name.
  for (const std::string& folder : folders) job_.files.sync_directory(folder);
  check_source_unchanged(written);
  record_findings();
  for (const Written& piece : written) {
    journal_.add_piece(piece.piece, piece.digest);
    state_.digests[piece.piece] = piece.digest;
  }
  journal_.commit();

  for (const auto& [index, file] : touched) {
    const PlannedFile& planned = job_.plan.files[index];
    if (!state_.is_filled(planned)) continue;
    const bool must_wait = job_.options.part || (state_.replaces && !job_.plan.is_in_place);
    if (!must_wait && !planned.is_entry) {
      unpublished_[index] = inputs_of(job_.plan, job_.plan.pieces_of(planned));
    }
    const std::lock_guard lock(mutex_);
    open_files_.erase(index);
  }
  publish_whole_files();
  has_failed_ = false;
}

void OutputSet::publish_whole_files() {
  const auto is_in_doubt = [&](uint32_t input) { return job_.downloads.is_in_doubt(input); };
  std::vector<uint32_t> ready;
  for (const auto& [file, inputs] : unpublished_) {
    if (std::ranges::none_of(inputs, is_in_doubt)) ready.push_back(file);
  }
  for (const uint32_t file : ready) unpublished_.erase(file);
  publish(ready);
}

void OutputSet::take_back(std::span<const uint32_t> pieces) {
  const std::lock_guard commit_lock(commit_mutex_);
  for (const uint32_t piece : pieces) journal_.take_back_piece(piece);
  journal_.commit();
}

void OutputSet::publish(const std::vector<uint32_t>& files) {
  if (files.empty()) return;
  withdraw_old_artifact();
  std::set<std::string> folders;
  for (const uint32_t index : files) {
    const std::string& name = job_.plan.files[index].path;
    if (const InputFile* original = job_.plan.files[index].attributes_from) {
      job_.files.copy_attributes(original->status, job_.paths.temporary_path(name));
    }
    job_.files.rename(job_.paths.temporary_path(name), job_.paths.final_path(name));
    folders.insert(parent_path(job_.paths.final_path(name)));
  }
  for (const std::string& folder : folders) job_.files.sync_directory(folder);
  for (const uint32_t index : files) {
    const std::string path = job_.paths.final_path(job_.plan.files[index].path);
    state_.modified_ns[index] = job_.files.status(path).value_or(FileStatus{}).modified_ns;
    journal_.add_published(index, state_.modified_ns[index]);
    state_.files[index] = FileState::kPublished;
  }
  journal_.commit();
}

// Without its entry file the old set cannot load, so it never loads mixed with the new one.
void OutputSet::withdraw_old_artifact() {
  if (!state_.replaces || std::exchange(has_withdrawn_, true)) return;
  const Plan& plan = job_.plan;
  for (size_t i = 0; i < plan.files.size() && plan.files.size() > 1; ++i) {
    if (!plan.files[i].is_entry) continue;
    // In a job that works in place, a lane may be opening this file's temporary.
    const std::lock_guard lock(mutex_);
    if (state_.files[i] != FileState::kPublished) {
      job_.files.remove(job_.paths.final_path(plan.files[i].path));
    }
  }
  std::set<std::string> folders{plan.root()};
  for (const std::string& name : state_.stale_files) {
    if (!job_.files.status(job_.paths.final_path(name))) continue;
    job_.files.remove(job_.paths.final_path(name));
    folders.insert(parent_path(job_.paths.final_path(name)));
  }
  for (const std::string& folder : folders) job_.files.sync_directory(folder);
}

void OutputSet::finish() {
  std::vector<uint32_t> others;
  std::vector<uint32_t> entries;
  for (uint32_t i = 0; i < state_.files.size(); ++i) {
    const PlannedFile& file = job_.plan.files[i];
    if (!file.is_selected || state_.files[i] == FileState::kPublished) continue;
    require(state_.is_filled(file));
    if (file.size_bytes == 0) open(i)->sync();
    (file.is_entry ? entries : others).push_back(i);
  }
  withdraw_old_artifact();
  publish(others);
  publish(entries);
}

}  // namespace kconv
