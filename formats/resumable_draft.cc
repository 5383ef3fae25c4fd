#include "formats/resumable_draft.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::string progress_path_for(const std::string& path) {
  // Its own temporary must have a name that is not too long either.
  constexpr size_t kLongestName = 200;
  std::string name = file_name(path);
  if (name.size() > kLongestName) name = hash_of(bytes_of(name)).hex();
  return temporary_beside(join_path(parent_path(path), name)) + ".progress";
}

}  // namespace

ResumableDraft::ResumableDraft(FileSystem& files, const std::string& path,
                               const GgufMetadata& metadata, std::span<const GgufTensor> tensors,
                               const Hash& job, std::vector<MutableBytes> counters)
    : files_(files),
      progress_path_(progress_path_for(path)),
      draft_(files, path, metadata, tensors, GgufDraft::Leftover::kReuse),
      counters_(std::move(counters)),
      head_{.job = job},
      copies_(tensors.size()) {
  for (const MutableBytes field : record_fields()) record_bytes_ += field.size();
  record_bytes_ = round_up(record_bytes_ + sizeof(Hash), kStreamAlignment);
  shadows_.push_back(2 * record_bytes_);
  for (const GgufTensor& tensor : tensors) {
    shadows_.push_back(shadows_.back() + tensor.size_bytes());
  }

  if (files.status(progress_path_)) {
    // A failure to read them is no reason to lose them.
    draft_.keep(true);
    start_ = draft_.is_reused() && resume() ? Start::kResumed : Start::kOverOtherWork;
    draft_.keep(has_commit());
  }
  if (!has_commit()) {
    progress_ = files.open(progress_path_, Access::kCreate);
    files.sync_directory(parent_path(path));
  }
  committed_head_ = head_;
  committed_copies_ = copies_;
}

ResumableDraft::~ResumableDraft() {
  if (!progress_ || (has_commit() && !is_abandoned_)) return;
  draft_.keep(false);
  remove_if_possible(files_, progress_path_);
}

std::vector<MutableBytes> ResumableDraft::record_fields() {
  std::vector<MutableBytes> fields{writable_bytes(std::span(&head_, 1)),
                                   writable_bytes(std::span(copies_))};
  fields.insert(fields.end(), counters_.begin(), counters_.end());
  return fields;
}

bool ResumableDraft::resume() {
  if (files_.read_link(progress_path_)) return false;
  progress_ = files_.open(progress_path_, Access::kUpdate);
  const Head fresh = head_;
  std::map<uint64_t, std::vector<uint8_t>, std::greater<>> newest_first;
  for (const uint64_t offset : {uint64_t{0}, record_bytes_}) {
    if (progress_->status().size_bytes < offset + record_bytes_) continue;
    std::vector<uint8_t> record(record_bytes_ - sizeof(Hash));
    Hash checksum;
    progress_->read(offset, record);
    progress_->read(offset + record.size(), writable_bytes(std::span(&checksum, 1)));
    std::memcpy(&head_, record.data(), sizeof head_);
    if (checksum == hash_of(record) && head_.job == fresh.job) {
      newest_first.emplace(head_.sequence, std::move(record));
    }
  }
  // The newest may have reached the disk before the data that it refers to.
  for (const auto& [sequence, record] : newest_first) {
    const uint8_t* from = record.data();
    const auto fill = [&](MutableBytes field) {
      std::copy_n(from, field.size(), field.begin());
      from += field.size();
    };
    fill(writable_bytes(std::span(&head_, 1)));
    fill(writable_bytes(std::span(copies_)));
    if (!is_intact()) continue;
    std::ranges::for_each(counters_, fill);
    draft_.sync();
    progress_->sync();
    return true;
  }
  head_ = fresh;
  std::ranges::fill(copies_, Copy{});
  return false;
}

bool ResumableDraft::is_intact() const {
  const uint64_t file_bytes = progress_->status().size_bytes;
  std::vector<uint8_t> bytes;
  for (size_t tensor = 0; tensor < copies_.size(); ++tensor) {
    const Copy& copy = copies_[tensor];
    if (copy.place == Place::kNowhere) continue;
    if (copy.place == Place::kShadow && shadows_[tensor + 1] > file_bytes) return false;
    bytes.resize(size_of(tensor));
    read(tensor, bytes);
    if (hash_of(bytes) != copy.contents) return false;
  }
  if (head_.scratch_bytes == 0) return true;
  if (scratch_start() + head_.scratch_bytes > file_bytes) return false;
  Hasher hasher;
  for (uint64_t at = 0; at < head_.scratch_bytes; at += bytes.size()) {
    bytes.resize(std::min(kMiB, head_.scratch_bytes - at));
    read_scratch(at, bytes);
    hasher.add(bytes);
  }
  return hasher.result() == head_.scratch_contents;
}

void ResumableDraft::read(size_t tensor, MutableBytes into) const {
  switch (copies_.at(tensor).place) {
    case Place::kDraft:
      return draft_.read(tensor, into);
    case Place::kShadow:
      return progress_->read(shadows_[tensor], into);
    case Place::kNowhere:
      std::ranges::fill(into, 0);
  }
}

void ResumableDraft::write(size_t tensor, Bytes data) {
  require(data.size() == size_of(tensor));
  if (committed_copies_.at(tensor).place == Place::kDraft) {
    progress_->write(shadows_[tensor], data);
    copies_[tensor] = {Place::kShadow, hash_of(data)};
  } else {
    draft_.write(tensor, 0, data);
    copies_[tensor] = {Place::kDraft, hash_of(data)};
  }
}

void ResumableDraft::replace_scratch(uint64_t size_bytes) {
  const Head& old = committed_head_;
  head_.scratch_offset_bytes =
      size_bytes <= old.scratch_offset_bytes ? 0 : old.scratch_offset_bytes + old.scratch_bytes;
  head_.scratch_bytes = 0;
  scratch_hasher_ = {};
}

void ResumableDraft::append_scratch(Bytes data) {
  progress_->write(scratch_start() + head_.scratch_bytes, data);
  head_.scratch_bytes += data.size();
  scratch_hasher_.add(data);
  head_.scratch_contents = scratch_hasher_.result();
}

void ResumableDraft::read_scratch(uint64_t offset_bytes, MutableBytes into) const {
  require(offset_bytes + into.size() <= head_.scratch_bytes);
  progress_->read(scratch_start() + offset_bytes, into);
}

void ResumableDraft::commit() {
  head_.sequence = committed_head_.sequence + 1;
  std::vector<uint8_t> record;
  for (const MutableBytes field : record_fields()) {
    record.insert(record.end(), field.begin(), field.end());
  }
  record.resize(record_bytes_ - sizeof(Hash));
  Hash checksum = hash_of(record);
  std::ranges::copy(writable_bytes(std::span(&checksum, 1)), std::back_inserter(record));
  draft_.keep(true);
  draft_.sync();
  progress_->write(head_.sequence % 2 * record_bytes_, record);
  progress_->sync();
  committed_head_ = head_;
  committed_copies_ = copies_;
}

void ResumableDraft::publish() {
  commit();
  std::vector<uint8_t> bytes;
  for (size_t tensor = 0; tensor < copies_.size(); ++tensor) {
    if (copies_[tensor].place == Place::kDraft) continue;
    bytes.resize(size_of(tensor));
    read(tensor, bytes);
    draft_.write(tensor, 0, bytes);
  }
  draft_.publish();
  progress_.reset();
  files_.remove(progress_path_);
}

void remove_stale_progress(FileSystem& files, const std::string& path) {
  if (!files.status(temporary_beside(path))) remove_if_possible(files, progress_path_for(path));
}

}  // namespace kconv
