#include "convert/executor/download_check.h"

#include <algorithm>

#include "quant/error.h"

namespace kconv {

DownloadCheck::DownloadCheck(FileSystem& files, const PlanSource& source,
                             const Supervision& supervision)
    : supervision_(supervision), hashes_(files, source) {
  for (const InputFile* file : source.inputs()) inputs_.emplace_back().file = file;
}

void DownloadCheck::trust(uint32_t input) {
  if (inputs_[input].state == State::kUnwanted) inputs_[input].state = State::kPassed;
}

void DownloadCheck::demand(uint32_t input) {
  Input& one = inputs_[input];
  const PublishedFile* published = hashes_.published(input);
  if (published == nullptr || one.state != State::kUnwanted || one.file->status.is_consumed) return;
  one.hasher = std::make_unique<PublishedHasher>(*published, one.file->status.size_bytes);
  one.state = State::kPending;
}

bool DownloadCheck::is_in_doubt(uint32_t input) const {
  const State state = inputs_[input].state;
  return state == State::kPending || state == State::kDamaged;
}

std::vector<uint32_t> DownloadCheck::in_state(State state) const {
  std::vector<uint32_t> found;
  for (uint32_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].state == state) found.push_back(i);
  }
  return found;
}

void DownloadCheck::add(uint32_t input, uint64_t offset, Bytes bytes) {
  Input& one = inputs_[input];
  require(offset <= one.hashed_bytes);
  if (offset + bytes.size() <= one.hashed_bytes) return;
  one.hasher->add(bytes.subspan(one.hashed_bytes - offset));
  one.hashed_bytes = offset + bytes.size();
  if (one.hashed_bytes != one.file->status.size_bytes) return;
  one.state = one.hasher->matches() ? State::kPassed : State::kDamaged;
}

void DownloadCheck::read_until(uint32_t input, uint64_t end, const StreamBuffer& buffer) {
  const InputFile& file = *inputs_[input].file;
  end = std::min(end, file.status.size_bytes);
  for (uint64_t at = hashed_bytes(input); at < end; at = hashed_bytes(input)) {
    supervision_.check();
    const MutableBytes bytes = buffer.for_transfer(at, std::min(kReadBytes, end - at));
    file.file->stream_in(at, bytes);
    add(input, at, bytes);
  }
}

void DownloadCheck::finish(std::span<const uint32_t> inputs, size_t lanes) {
  std::vector<uint32_t> pending;
  std::ranges::copy_if(inputs, std::back_inserter(pending),
                       [&](uint32_t input) { return is_pending(input); });
  const auto left_bytes = [&] {
    uint64_t bytes = 0;
    for (const uint32_t input : pending) {
      bytes += inputs_[input].file->status.size_bytes - hashed_bytes(input);
    }
    return bytes;
  };
  const uint64_t total_bytes = left_bytes();
  run_lanes(
      lanes, pending.size(), supervision_,
      [&](size_t, size_t i) { read_until(pending[i], UINT64_MAX, StreamBuffer(kBufferBytes)); },
      [&] {
        if (total_bytes == 0) return;
        supervision_.report({"checking the download", total_bytes - left_bytes(), total_bytes});
      });
  refuse_damaged();
}

void DownloadCheck::refuse_damaged() const {
  const std::vector<uint32_t> bad = damaged();
  if (!bad.empty()) fail(ErrorKind::kInput, hashes_.complaint(bad));
}

}  // namespace kconv
