#include "convert/executor/download_check.h"

#include <algorithm>
#include <utility>

#include "convert/executor/source_manifest.h"
#include "quant/error.h"

namespace kconv {

DownloadCheck::DownloadCheck(FileSystem& files, const PlanSource& source,
                             const Supervision& supervision)
    : source_(source), supervision_(supervision), hashes_(files, source) {
  for (const InputFile* file : source.inputs()) inputs_.emplace_back().file = file;
  std::vector<const InputFile*> unpublished = source.bulk_inputs();
  std::erase_if(unpublished, [&](const InputFile* file) {
    return file == source.imatrix || has_hash(file->index);
  });
  if (unpublished.empty()) return;
  SourceManifest manifest(files, source, unpublished);
  if (!manifest.reader) return;
  manifest.for_each_weight_piece(source, [&](const Extent& place, const Hash& hash) {
    inputs_[place.input->index].pieces.push_back({place.offset_bytes, place.end_bytes(), hash});
    manifest_ = manifest.path;
  });
  for (Input& input : inputs_) std::ranges::sort(input.pieces, {}, &WrittenPiece::offset_bytes);
}

bool DownloadCheck::has_hash(uint32_t input) const {
  return hashes_.published(input) != nullptr || !inputs_[input].pieces.empty();
}

void DownloadCheck::trust(uint32_t input) {
  if (inputs_[input].state == State::kUnwanted) inputs_[input].state = State::kPassed;
}

void DownloadCheck::demand_all() {
  for (const InputFile* file : source_.bulk_inputs()) {
    demand(file == source_.imatrix ? static_cast<uint32_t>(inputs_.size() - 1) : file->index);
  }
}

void DownloadCheck::demand(uint32_t input) {
  Input& one = inputs_[input];
  if (!has_hash(input) || one.state != State::kUnwanted || one.file->status.is_consumed) return;
  if (const PublishedFile* published = hashes_.published(input)) {
    one.hasher = std::make_unique<PublishedHasher>(*published, one.file->status.size_bytes);
  }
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

bool DownloadCheck::Input::add_to_pieces(uint64_t offset, Bytes bytes) {
  const uint64_t end = offset + bytes.size();
  for (; passed_pieces < pieces.size(); ++passed_pieces) {
    const WrittenPiece& piece = pieces[passed_pieces];
    if (!piece_hasher) piece_hasher = std::make_unique<Hasher>();
    const uint64_t first = std::clamp(piece.offset_bytes, offset, end);
    piece_hasher->add(
        bytes.subspan(first - offset, std::clamp(piece.end_bytes, first, end) - first));
    if (piece.end_bytes > end) break;
    if (std::exchange(piece_hasher, nullptr)->result() != piece.hash) return false;
  }
  return true;
}

void DownloadCheck::add(uint32_t input, uint64_t offset, Bytes bytes) {
  Input& one = inputs_[input];
  require(offset <= one.hashed_bytes);
  if (offset + bytes.size() <= one.hashed_bytes) return;
  const Bytes fresh = bytes.subspan(one.hashed_bytes - offset);
  if (one.hasher) {
    one.hasher->add(fresh);
  } else if (is_pending(input) && !one.add_to_pieces(one.hashed_bytes, fresh)) {
    one.state = State::kDamaged;
  }
  one.hashed_bytes = offset + bytes.size();
  if (one.hashed_bytes != one.file->status.size_bytes || !is_pending(input)) return;
  one.state = !one.hasher || one.hasher->matches() ? State::kPassed : State::kDamaged;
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
        supervision_.report({hashes_.is_empty() ? "checking the source" : "checking the download",
                             total_bytes - left_bytes(), total_bytes});
      });
  refuse_damaged();
}

void DownloadCheck::refuse_damaged() const {
  const std::vector<uint32_t> bad = damaged();
  if (bad.empty()) return;
  const Input& first = inputs_[bad.front()];
  if (first.hasher) fail(ErrorKind::kInput, hashes_.complaint(bad));
  const WrittenPiece& piece = first.pieces[first.passed_pieces];
  refuse_wrong_checksum(
      source_, {first.file, piece.offset_bytes, piece.end_bytes - piece.offset_bytes}, manifest_);
}

}  // namespace kconv
