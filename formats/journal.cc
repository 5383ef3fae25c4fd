#include "formats/journal.h"

#include <algorithm>
#include <charconv>
#include <thread>
#include <tuple>

#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kJournalFormat = "kconv-journal";
constexpr uint64_t kJournalVersion = 1;

}  // namespace

std::string journal_path_for(const std::string& manifest_path) {
  return manifest_path + ".journal";
}

std::string journal_path_for(const std::string& manifest_path, const Part& part) {
  return fmt::format("{}.part-{}-of-{}.journal", manifest_path, part.number, part.count);
}

std::vector<Part> journalled_parts(FileSystem& files, const std::string& manifest_path) {
  std::vector<Part> parts;
  if (!is_folder(files, parent_path(manifest_path))) return parts;
  const std::string start = file_name(manifest_path) + ".part-";
  for (const std::string& name : files.open_directory(parent_path(manifest_path))->names()) {
    const size_t of = name.rfind("-of-");
    if (!name.starts_with(start) || of == std::string::npos || of < start.size()) continue;
    Part part{};
    std::from_chars(&name[start.size()], &name[of], part.number);
    std::from_chars(&name[of + 4], name.data() + name.size(), part.count);
    if (journal_path_for(file_name(manifest_path), part) == name) parts.push_back(part);
  }
  std::ranges::sort(parts);
  return parts;
}

bool has_record(FileSystem& files, const std::string& manifest_path) {
  return files.status(manifest_path) || files.status(journal_path_for(manifest_path));
}

std::string artifact_of_splits(FileSystem& files, const std::string& prefix) {
  const auto last_written = [&](const std::string& artifact) {
    const std::string manifest = manifest_path_for(artifact);
    const std::string record =
        is_unfinished(files, manifest) ? journal_path_for(manifest) : manifest;
    const std::optional<FileStatus> status = files.status(record);
    // A file of that name is an artifact of its own, such as the source of the splits.
    const bool is_of_splits = status && !files.status(artifact);
    return std::tuple(is_of_splits, status.has_value(), status.value_or(FileStatus{}).modified_ns);
  };
  const std::string whole = prefix + ".gguf";
  return last_written(prefix) > last_written(whole) ? prefix : whole;
}

std::string artifact_of_gguf(FileSystem& files, const std::string& path) {
  const std::string real = files.follow_links(path);
  const std::optional<SplitName> split = SplitName::parse(real);
  return split ? artifact_of_splits(files, split->prefix) : real;
}

bool is_unfinished(FileSystem& files, const std::string& manifest_path) {
  return files.status(journal_path_for(manifest_path)).value_or(FileStatus{}).size_bytes != 0;
}

std::optional<JournalHead> unfinished_head(FileSystem& files, const std::string& manifest_path) {
  return Journal(files, journal_path_for(manifest_path), std::nullopt).head();
}

std::optional<JournalHead> latest_head(FileSystem& files, const std::string& manifest_path) {
  try {
    if (std::optional<JournalHead> head = unfinished_head(files, manifest_path)) return head;
    for (const Part& part : journalled_parts(files, manifest_path)) {
      const Journal journal(files, journal_path_for(manifest_path, part), std::nullopt);
      if (std::optional<JournalHead> head = journal.head()) return head;
    }
    if (!files.status(manifest_path)) return std::nullopt;
    ManifestHead made = ManifestReader(files, manifest_path).head();
    made.follow_rename(artifact_of(files, manifest_path, made));
    JournalHead head{
        .stage = made.stage, .plan = made.plan, .sources = made.sources, .options = made.options};
    head.follows_replacement = made.follows_replacement;
    for (const ManifestFile& file : made.files) head.files.push_back(file.path);
    return head;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return std::nullopt;
  }
}

Journal::Journal(FileSystem& files, std::string path, std::optional<Lock> lock)
    : files_(files), path_(std::move(path)), is_locked_(lock.has_value()) {
  if (!lock) {
    if (files.status(path_)) file_ = files.open(path_, Access::kRead);
    return;
  }
  // A part that ends has the lock to itself for a moment, while it clears up.
  for (int tries = *lock == Lock::kShared ? 20 : 1; !take_lock(*lock);) {
    if (--tries == 0) {
      fail_resource("{}: another kconv or krun is writing this output; wait for it, or stop it",
                    path_);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

bool Journal::take_lock(Lock kind) {
  file_ = files_.open(path_, Access::kUpdateOrCreate);
  // The holder may have replaced or removed the file between our open and our lock.
  const bool is_held = file_->try_lock(kind);
  const std::optional<FileStatus> named = files_.status(path_);
  return is_held && named && named->same_file(file_->status());
}

Journal::~Journal() {
  try {
    if (replacement_) files_.remove(temporary_beside(path_));
    if (!is_locked_ || !file_ || file_->status().size_bytes != 0) return;
    if (file_->try_lock(Lock::kExclusive) &&
        files_.status(path_).value_or(FileStatus{}).same_file(file_->status())) {
      files_.remove(path_);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next run ignores both leftovers
  }
}

std::optional<JournalHead> Journal::head() const {
  if (!file_) return std::nullopt;
  RecordReader log(*file_, path_);
  if (!log.expect_format(kJournalFormat, kJournalVersion)) return std::nullopt;
  JournalHead head;
  while (log.next() && log.tag() != "done") {
    const std::string_view tag = log.tag();
    kListLimit.check(head.files.size() + head.sources.size() + head.options.size(), path_);
    if (tag == "file") {
      head.files.push_back(log.inner_path(1));
    } else if (tag == "source") {
      head.sources.push_back(SourceStamp::read(log));
    } else if (tag == "option") {
      head.options.emplace_back(log.text(1), log.text(2));
    } else if (tag == "artifact") {
      head.artifact = log.text(1);
    } else if (tag == "inode") {
      head.inode = log.number(1);
    } else if (tag == "follows-replacement") {
      head.follows_replacement = true;
    } else if (tag == "plan") {
      head.stage = log.text(1);
      head.plan = log.hash(2);
      head.may_replace = log.text(3) != "keep";
      head.is_in_place = log.text(3) == "in-place";
    }
  }
  return head;
}

void Journal::replay(const JournalEvents& events) const {
  if (!file_) return;
  RecordReader log(*file_, path_);
  if (!log.expect_format(kJournalFormat, kJournalVersion)) return;
  while (log.next()) {
    const std::string_view tag = log.tag();
    if (tag == "done" && events.piece) {
      events.piece(log.number(1),
                   PieceDigest{log.hash(2), log.hash(3), log.number(4), read_distortion(log, 5)});
    } else if (tag == "undone" && events.piece) {
      events.piece(log.number(1), std::nullopt);
    } else if (tag == "published" && events.published) {
      events.published(log.number(1), log.number(2));
    } else if (tag == "zeros" && events.zeros) {
      events.zeros(read_zero_range(log));
    } else if (tag == "checked" && events.checked) {
      events.checked(read_source_number(log));
    }
  }
}

void Journal::restart(const JournalHead& head) {
  replacement_ = files_.open(temporary_beside(path_), Access::kCreate);
  require(replacement_->try_lock(Lock::kExclusive));
  log_ = std::make_unique<RecordWriter>(*replacement_);
  log_->add(kJournalFormat, kJournalVersion);
  const std::string_view manner = head.may_replace ? "replace" : "keep";
  log_->add("plan", head.stage, head.plan, head.is_in_place ? "in-place" : manner);
  log_->add("artifact", head.artifact);
  log_->add("inode", replacement_->status().inode);
  if (head.follows_replacement) log_->add("follows-replacement");
  for (const auto& [name, value] : head.options) log_->add("option", name, value);
  for (const SourceStamp& source : head.sources) source.write(*log_);
  for (const std::string& file : head.files) log_->add("file", file);
}

void Journal::add_piece(uint64_t piece, const PieceDigest& digest) {
  add_with_distortion(*log_, digest.distortion, "done", piece, digest.output, digest.source,
                      digest.inexact_scales);
}

void Journal::take_back_piece(uint64_t piece) { log_->add("undone", piece); }

void Journal::add_published(uint64_t file, uint64_t modified_ns) {
  log_->add("published", file, modified_ns);
}

void Journal::commit() {
  log_->flush();
  (replacement_ ? replacement_ : file_)->sync();
  if (!replacement_) return;
  files_.rename(temporary_beside(path_), path_);
  file_ = std::move(replacement_);
  files_.sync_directory(parent_path(path_));
}

void Journal::remove() {
  files_.remove(path_);
  log_.reset();
  file_.reset();
  files_.sync_directory(parent_path(path_));
}

}  // namespace kconv
