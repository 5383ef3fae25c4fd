#include "convert/executor/survey.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "convert/executor/only_copy.h"
#include "convert/executor/source_changes.h"
#include "convert/reuse.h"
#include "formats/io/path.h"
#include "formats/io/stream_buffer.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

class Survey {
 public:
  explicit Survey(const JobContext& job)
      : job_(job), plan_(job.plan), overrides_(job.options.force || job.plan.is_in_place) {
    state_.may_replace = overrides_;
    state_.modified_ns.resize(plan_.files.size());
    journalled_ns_.resize(plan_.files.size(), INT64_MAX);
    forget_everything();
    for (size_t i = 0; i < plan_.files.size(); ++i) file_named_.emplace(plan_.files[i].path, i);
  }

  JobState run(const JobJournals& journals) {
    for (const Journal& journal : journals.all()) read_journal(journal);
    if (!resumes_) read_manifest(!has_journal_);
    const bool is_same_copy = recorded_stamps_ == source_stamps(plan_);
    if (!is_same_copy) compare_source();
    if (job_.is_only_copy && resumes_) forget_outdated_header();
    for (size_t i = 0; i < plan_.files.size(); ++i) examine_file(i);
    refuse_spine_of_a_mixture();
    find_stale_files();
    state_.may_replace |= state_.replaces;
    if (job_.is_only_copy) expect_source_of_the_rest();
    state_.findings.add({rescanned_.take()});
    if (plan_.reuse) state_.findings.add(plan_.reuse->findings());

    state_.is_finished = !has_journal_ && is_same_copy && !has_touched_files_ && !state_.replaces;
    for (size_t i = 0; i < plan_.files.size(); ++i) {
      if (plan_.files[i].is_selected && state_.files[i] != FileState::kPublished) {
        state_.is_finished = false;
      }
    }
    return std::move(state_);
  }

 private:
  void forget_everything() {
    state_.digests.assign(plan_.pieces.size(), std::nullopt);
    state_.files.assign(plan_.files.size(), FileState::kUnstarted);
  }

  size_t file_of(uint64_t piece) const {
    return std::ranges::upper_bound(plan_.files, piece, {}, &PlannedFile::end_piece) -
           plan_.files.begin();
  }

  void forget_file(size_t index) {
    const PlannedFile& file = plan_.files[index];
    std::fill(state_.digests.begin() + file.first_piece, state_.digests.begin() + file.end_piece,
              std::nullopt);
    state_.files[index] = FileState::kUnstarted;
  }

  void read_journal(const Journal& journal) {
    const std::optional<JournalHead> head = journal.head();
    if (!head) return;
    has_journal_ = true;
    old_files_.insert(head->files.begin(), head->files.end());
    if (head->plan != job_.identity) {
      if (std::ranges::none_of(head->files,
                               [&](const std::string& name) { return has_any_of(name); })) {
        return;
      }
      if (was_planned_from_damage(journal, *head)) {
        abandoned_.insert(head->files.begin(), head->files.end());
        return;
      }
      refuse_other_plan(head->stage, head->sources,
                        fmt::format("holds an unfinished job, recorded in {},", journal.path()));
      return;
    }
    state_.may_replace |= head->may_replace;
    if (!std::exchange(resumes_, true)) recorded_stamps_ = head->sources;
    std::erase_if(recorded_stamps_, [&](const SourceStamp& stamp) {
      return std::ranges::count(head->sources, stamp) == 0;
    });
    SourceFindings found;
    const FileStatus status = job_.files.status(journal.path()).value_or(FileStatus{});
    const int64_t time = status.inode == head->inode ? status.modified_ns : INT64_MIN;
    journal.replay({[&](uint64_t piece, const std::optional<PieceDigest>& digest) {
                      if (piece >= plan_.pieces.size()) return;
                      state_.digests[piece] = digest;
                      int64_t& earliest = journalled_ns_[file_of(piece)];
                      earliest = std::min(earliest, time);
                    },
                    [&](uint64_t file, uint64_t modified_ns) {
                      if (file < plan_.files.size()) set_published(file, modified_ns);
                    },
                    [&](const SourceRange& range) { found.zeros.push_back(range); },
                    [&](uint32_t input) { found.checked.insert(input); }});
    state_.findings.add(found.carried_over(head->sources, plan_.source));
  }

  // Planning reads a few values, such as the final norm's, so fetching a damaged shard again can
  // give the same command another plan.
  bool was_planned_from_damage(const Journal& journal, const JournalHead& head) const {
    const std::vector<SourceStamp> stamps = source_stamps(plan_);
    if (head.stage != plan_.stage || head.options != plan_.options ||
        head.sources.size() != stamps.size()) {
      return false;
    }
    std::set<uint32_t> checked;
    journal.replay({.checked = [&](uint32_t input) { checked.insert(input); }});
    size_t fetched = 0;
    for (uint32_t i = 0; i < stamps.size(); ++i) {
      if (stamps[i] == head.sources[i]) continue;
      if (!job_.downloads.has_hash(i) || checked.contains(i)) return false;
      ++fetched;
    }
    return fetched != 0 && fetched != stamps.size();
  }

  // The first version may have written it with switches that the plan has since put right.
  void forget_outdated_header() {
    const Section& header = plan_.sections.front();
    // A file that was renamed but not recorded is known only by all its digests.
    if (header.is_tensor ||
        (state_.files.front() != FileState::kPublished && !has_started(plan_.files.front()))) {
      return;
    }
    const FetchingSource source;
    ReadContext context{source};
    for (size_t i = 0; i < plan_.pieces.size() && plan_.pieces[i].section == 0; ++i) {
      const Piece& piece = plan_.pieces[i];
      std::optional<PieceDigest>& digest = state_.digests[i];
      if (!digest || !reads_of(plan_, piece).empty()) continue;
      std::vector<uint8_t> bytes(piece.size_bytes);
      header.tensor->read(piece.tile, kRawBytes, context,
                          std::span(bytes).first(piece.tile.column_count));
      if (hash_of(bytes) != digest->output) digest.reset();
    }
  }

  // Nothing may be cleared away for a job that could never end.
  void expect_source_of_the_rest() const {
    for (size_t i = 0; i < plan_.pieces.size(); ++i) {
      const InputFile* gone = state_.digests[i] ? nullptr : consumed_input(plan_, plan_.pieces[i]);
      if (gone == nullptr) continue;
      fail_input(
          "{}: was deleted by --consume-source, and {} has since lost \"{}\" or the record of it; "
          "put back what was moved, or download that file again",
          gone->path, plan_.artifact, plan_.sections[plan_.pieces[i].section].name);
    }
  }

  void set_published(size_t file, uint64_t modified_ns) {
    state_.files[file] = FileState::kPublished;
    state_.modified_ns[file] = modified_ns;
  }

  bool has_any_of(const std::string& name) const {
    return job_.files.status(job_.paths.final_path(name)) ||
           job_.files.status(job_.paths.temporary_path(name));
  }

  // Returns only if the other plan's files may be replaced.
  void refuse_other_plan(const std::string& stage, const std::vector<SourceStamp>& sources,
                         const std::string& what) const {
    if (stage != plan_.stage) {
      fail_usage("{}: holds the output of \"kconv {}\"; delete it, or choose another output",
                 plan_.artifact, stage);
    }
    if (overrides_) return;
    std::string difference;
    for (const InputFile* input : plan_.source.inputs()) {
      const SourceStamp now = SourceStamp::of(*input);
      const auto then = std::ranges::find(sources, now.name, &SourceStamp::name);
      // Unlike the weights, the values of an imatrix are part of the plan.
      const bool differs = then == sources.end() || then->size_bytes != now.size_bytes ||
                           (input == plan_.source.imatrix && then->modified_ns != now.modified_ns);
      if (difference.empty() && differs) {
        difference = fmt::format(" (its {} is new or different)", now.name);
      }
    }
    fail_usage(
        "{}: {} with other options or another source{}; repeat that command, add --force to start "
        "over, or choose another output",
        plan_.artifact, what, difference);
  }

  // With a manifest in a place of the user's choice, nothing else ties it to this output.
  void refuse_if_of_another_artifact(const ManifestHead& head) const {
    const std::string named = join_path(parent_path(job_.paths.manifest()), head.artifact);
    const bool is_elsewhere = relative_path(named, plan_.artifact) != ".";
    const std::string entry = head.is_folder || head.files.empty()
                                  ? named
                                  : join_path(parent_path(named), head.files.front().path);
    if (!job_.options.manifest.empty() && is_elsewhere && job_.files.status(entry)) {
      fail_usage("{}: is the manifest of {}; name another file with --manifest",
                 job_.paths.manifest(), named);
    }
  }

  // Splits go by the name of a file that does not exist, which could be chosen as the output.
  void refuse_if_of_the_source(const ManifestHead& head) const {
    if (head.is_folder || head.files.empty()) return;
    const std::string first = job_.paths.final_path(head.files.front().path);
    const std::optional<FileStatus> status = job_.files.status(first);
    if (!status || !job_.paths.is_input(*status)) return;
    fail_usage(
        "{}: is the manifest of the input {}; choose another output, or another place with "
        "--manifest",
        job_.paths.manifest(), first);
  }

  // After another plan's unfinished job the manifest says which files are ours, but not what is in
  // them.
  void read_manifest(bool is_current) {
    if (!job_.files.status(job_.paths.manifest())) return;
    if (const std::optional<std::string> owner =
            read_home_link(job_.files, job_.paths.manifest())) {
      if (overrides_ || !holds_experts(job_.files, plan_.artifact)) return;
      fail_usage(
          "{}: is one of the expert folders of {}; repeat that command, add --force to start over, "
          "or choose another output",
          plan_.artifact, *owner);
    }
    try {
      ManifestReader manifest(job_.files, job_.paths.manifest());
      ManifestHead head = manifest.head();
      refuse_if_of_another_artifact(head);
      head.follow_rename(plan_.artifact);
      refuse_if_of_the_source(head);
      if (head.is_folder == plan_.is_folder) {
        for (const ManifestFile& file : head.files) old_files_.insert(file.path);
      }
      if (head.plan == job_.identity && is_current) {
        adopt(manifest, head);
      } else if (std::ranges::any_of(
                     head.files, [&](const ManifestFile& file) { return has_any_of(file.path); })) {
        refuse_other_plan(head.stage, head.sources, "was made");
      }
    } catch (const Error& error) {
      if (!overrides_ || error.kind() != ErrorKind::kInput) throw;
      forget_everything();
    }
  }

  void adopt(ManifestReader& manifest, const ManifestHead& head) {
    if (!head.origin.has_other_weights(plan_.origin)) recorded_stamps_ = head.sources;
    state_.findings = SourceFindings::of(head).carried_over(recorded_stamps_, plan_.source);
    if (job_.options.force) state_.findings.checked.clear();
    has_touched_files_ =
        !std::ranges::equal(head.homes, plan_.homes, [](const Home& a, const Home& b) {
          return a.path == b.path ||
                 (!a.path.empty() && !b.path.empty() && same_place(a.path, b.path));
        });
    std::vector<std::optional<size_t>> planned;
    for (const ManifestFile& file : head.files) {
      const auto found = file_named_.find(file.path);
      // --force over finished output writes it afresh, which is how damage is mended.
      const bool is_kept = found != file_named_.end() &&
                           !(job_.options.force && plan_.files[found->second].is_selected);
      planned.push_back(is_kept ? std::optional(found->second) : std::nullopt);
      if (is_kept) set_published(found->second, file.modified_ns);
    }
    manifest.for_each_piece([&](const ManifestPiece& recorded) {
      const std::optional<size_t>& file = planned[recorded.file];
      if (!file) return;
      const std::span<const Piece> pieces = plan_.pieces_of(plan_.files[*file]);
      const auto piece =
          std::ranges::lower_bound(pieces, recorded.offset_bytes, {}, &Piece::offset_bytes);
      if (piece != pieces.end()) state_.digests[&*piece - plan_.pieces.data()] = recorded.digest;
    });
  }

  // Whether the piece is in a temporary, and a hash will vouch for what it is made from.
  bool awaits_download(uint32_t piece) const {
    return state_.files[file_of(piece)] != FileState::kPublished &&
           std::ranges::all_of(inputs_of(plan_, {&plan_.pieces[piece], 1}),
                               [&](uint32_t input) { return job_.downloads.has_hash(input); });
  }

  void compare_source() {
    const bool may_mend = job_.is_only_copy || (resumes_ && job_.downloads.has_hashes());
    const std::vector<uint32_t> changed =
        changed_pieces(job_, state_, recorded_stamps_, may_mend, rescanned_);
    if (changed.empty()) return;
    const Piece& piece = plan_.pieces[changed.front()];
    const std::string origin = plan_.sections[piece.section].tensor->origin(piece.tile.first_row);
    const bool is_same_folder = plan_.source.has_consumed();
    if (job_.is_only_copy && resumes_ && !is_same_folder) {
      fail_usage(
          "{} has changed since {} was begun from it, and that is the only copy; download that "
          "file again, in the revision that the job began with",
          origin, plan_.artifact);
    }
    if (job_.is_only_copy && !resumes_) {
      fail_usage(
          "{} has changed since {} was written from it, and that is the only copy; choose another "
          "output, or run \"kconv verify --source --repair --force\"",
          origin, plan_.artifact);
    }
    // This is how a bad download is mended. For an only copy there is no starting over.
    if (job_.is_only_copy || (may_mend && std::ranges::all_of(changed, [&](uint32_t index) {
                                return awaits_download(index);
                              }))) {
      for (const uint32_t index : changed) state_.digests[index].reset();
      state_.warnings.push_back(origin +
                                " has changed; what was made from the changed bytes is made again");
    } else if (overrides_) {
      forget_everything();
    } else {
      fail_usage("{} has changed since {} was written from it; add --force to start over", origin,
                 plan_.artifact);
    }
  }

  // Among those that have a digest.
  std::vector<uint32_t> wrong_pieces(const PlannedFile& file, const std::string& path) {
    const uint64_t total_bytes = share_bytes(job_);
    const std::unique_ptr<File> existing = job_.files.open(path, Access::kRead);
    const StreamBuffer buffer(job_.budget.output_bytes + kStreamAlignment);
    std::vector<uint32_t> wrong;
    for (uint32_t i = file.first_piece; i < file.end_piece; ++i) {
      const std::optional<PieceDigest>& digest = state_.digests[i];
      if (!digest) continue;
      job_.options.supervision.check();
      const Piece& piece = plan_.pieces[i];
      const MutableBytes bytes = buffer.for_transfer(piece.offset_bytes, piece.size_bytes);
      existing->stream_in(piece.offset_bytes, bytes);
      compared_bytes_ = std::min(compared_bytes_ + bytes.size(), total_bytes);
      job_.options.supervision.report({"comparing the output", compared_bytes_, total_bytes});
      if (hash_of(bytes) == digest->output) continue;
      wrong.push_back(i);
      if (!job_.is_only_copy) break;  // one is enough to write the file again
    }
    return wrong;
  }

  bool holds_recorded_bytes(const PlannedFile& file) {
    return wrong_pieces(file, job_.paths.final_path(file.path)).empty();
  }

  // A temporary that is younger than its journal is a copy, or is that of another job with a file
  // of the same name. A journal that is itself a copy counts as older than any.
  void check_temporary(size_t index) {
    const std::string path = job_.paths.temporary_path(plan_.files[index].path);
    const FileStatus status = job_.files.status(path).value_or(FileStatus{});
    const int64_t made_ns = status.born_ns != 0 ? status.born_ns : status.modified_ns;
    if (!job_.share[index] || made_ns <= journalled_ns_[index]) return;
    const std::vector<uint32_t> wrong = wrong_pieces(plan_.files[index], path);
    for (const uint32_t piece : wrong) state_.digests[piece].reset();
    if (!wrong.empty() && !job_.is_only_copy) forget_file(index);
  }

  bool has_started(const PlannedFile& file) const {
    const auto digests =
        std::span(state_.digests).subspan(file.first_piece, file.end_piece - file.first_piece);
    return std::ranges::any_of(digests, &std::optional<PieceDigest>::has_value) &&
           job_.files.status(job_.paths.temporary_path(file.path))
                   .value_or(FileStatus{})
                   .size_bytes == file.length_bytes();
  }

  void examine_file(size_t index) {
    const PlannedFile& file = plan_.files[index];
    const std::string path = job_.paths.final_path(file.path);
    const std::optional<FileStatus> existing = job_.files.status(path);
    const bool has_size = existing && existing->size_bytes == file.length_bytes();
    const uint64_t modified_ns = existing.value_or(FileStatus{}).modified_ns;
    FileState& state = state_.files[index];

    // A file that was published may have been recalled since.
    if (resumes_ && file.is_selected && (state != FileState::kPublished || !existing) &&
        has_started(file)) {
      state = FileState::kStarted;
      check_temporary(index);
    } else if (state == FileState::kPublished && !state_.is_filled(file) && has_size && resumes_) {
      state = FileState::kRecalled;
      return;
    } else if (state == FileState::kPublished && state_.is_filled(file)) {
      if (!file.is_selected || (has_size && modified_ns == state_.modified_ns[index])) return;
      if (has_size && holds_recorded_bytes(file)) {
        has_touched_files_ = true;
        set_published(index, modified_ns);
        return;
      }
      if (existing && job_.is_only_copy) {
        fail_usage(
            "{}: has changed since it was written, and is the only copy; keep it, download the "
            "source again, and run \"kconv verify --repair --source\"",
            path);
      }
      if (existing && !overrides_) {
        refuse_if_only_copy(job_.files, path, "choose another output");
        fail_usage("{}: has changed since it was written; delete it and run this again", path);
      }
      forget_file(index);
    } else if (resumes_ && has_size && state_.is_filled(file) && holds_recorded_bytes(file)) {
      set_published(index, modified_ns);  // the job died between the rename and its record
      return;
    } else {
      forget_file(index);
    }

    if (existing && (file.is_selected || (plan_.is_in_place && file.is_entry))) {
      replace(file.path);
    } else if (existing && !plan_.is_in_place && old_files_.contains(file.path)) {
      fail_usage(
          "{}: is of another source or an interrupted --force, and would stay among the new files; "
          "replace the whole store, or choose another output",
          path);
    }
  }

  // The last of several runs adds the spine, counting on the experts that the manifest lists.
  void refuse_spine_of_a_mixture() const {
    const auto is_entry = [](const PlannedFile& file) { return file.is_entry && file.is_selected; };
    if (!plan_.experts || std::ranges::none_of(plan_.files, is_entry)) return;
    for (size_t i = 0; i < plan_.files.size(); ++i) {
      if (plan_.files[i].is_selected || state_.files[i] == FileState::kPublished) continue;
      fail_usage(
          "{}: was written from another source or with other options than this run has; repeat "
          "those, or leave out --layers and --expert-range",
          job_.paths.final_path(plan_.files[i].path));
    }
  }

  void replace(const std::string& name, std::string_view verb = "replace") {
    if (!state_.may_replace && !abandoned_.contains(name)) {
      if (job_.is_only_copy) {
        fail_usage(
            "{}: is not in the records of the only copy that --consume-source left here; give any "
            "--manifest that the job had, or move this file away if you put it there",
            job_.paths.final_path(name));
      }
      fail_usage("{}: already exists; add --force to {} it, or choose another output",
                 job_.paths.final_path(name), verb);
    }
    state_.replaces = true;
  }

  // A record may come from anyone, and a link in the output folder may lead anywhere.
  bool is_within_output(const std::string& name) const {
    const std::string folder = parent_path(name);
    if (folder == "." || std::ranges::count(plan_.homes, folder, &Home::name) != 0) return true;
    return plan_.is_folder &&
           stays_inside(relative_path(job_.paths.final_path(folder), plan_.root()));
  }

  void find_stale_files() {
    // What has been added to this job's own output is the user's doing. The journal of a job that
    // resumes lists what it set out to remove.
    const bool keeps_additions = resumes_ || !recorded_stamps_.empty();
    for (const std::string& name : job_.paths.confusables()) {
      const bool is_adapter = name == kAdapterName || name == kPickledAdapterName;
      if (keeps_additions && (is_adapter || is_loaded_companion(name))) continue;
      if (is_adapter) {
        fail_usage("{}: would be applied to the output; move it away, or choose another output",
                   job_.paths.final_path(name));
      }
      old_files_.insert(name);
    }
    for (const std::string& name : old_files_) {
      if (file_named_.contains(name) || !is_within_output(name)) continue;
      const std::string path = job_.paths.final_path(name);
      const std::optional<FileStatus> existing = job_.files.status(path);
      if (existing && (!existing->is_regular || job_.paths.is_input(*existing))) continue;
      if (existing) replace(name, "remove");
      state_.stale_files.push_back(name);
    }
  }

  const JobContext& job_;
  const Plan& plan_;
  bool overrides_;  // what would otherwise be refused for want of --force
  std::unordered_map<std::string_view, size_t> file_named_;
  JobState state_;
  bool has_journal_ = false;  // of this plan or another
  bool resumes_ = false;
  bool has_touched_files_ = false;  // with new times or places, but the same bytes
  uint64_t compared_bytes_ = 0;
  std::vector<SourceStamp> recorded_stamps_;
  std::vector<int64_t> journalled_ns_;  // for each file, the oldest journal that has pieces of it
  ZeroRanges rescanned_;
  std::set<std::string> old_files_;  // what an earlier run wrote or meant to
  std::set<std::string> abandoned_;  // those of them that may go without --force
};

}  // namespace

JobState survey(const JobContext& job, const JobJournals& journals) {
  return Survey(job).run(journals);
}

}  // namespace kconv
