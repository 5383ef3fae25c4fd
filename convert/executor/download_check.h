// Checks a source's shards against the hashes that they were downloaded with. One that has none,
// and that kconv wrote, has its tensors checked against its manifest.
#pragma once

#include <atomic>
#include <deque>

#include "convert/lanes.h"
#include "convert/source_hashes.h"
#include "formats/hash.h"

namespace kconv {

// Files are numbered as in PlanSource::inputs(). Any thread may ask about them, but only one at a
// time may hash a file. The arguments must outlive this.
class DownloadCheck {
 public:
  static constexpr uint64_t kReadBytes = 4 * kMiB;
  static constexpr uint64_t kBufferBytes = kReadBytes + kStreamAlignment;

  DownloadCheck(FileSystem& files, const PlanSource& source, const Supervision& supervision);

  const SourceHashes& hashes() const { return hashes_; }
  // Of either kind.
  bool has_hash(uint32_t input) const;
  bool has_hashes() const { return !hashes_.is_empty() || !manifest_.empty(); }
  // For a file that an earlier run has checked.
  void trust(uint32_t input);
  // Makes it pending, unless it has no hash, has passed, or is gone.
  void demand(uint32_t input);
  // The same for every file of weights, and for the imatrix.
  void demand_all();

  bool is_pending(uint32_t input) const { return inputs_[input].state == State::kPending; }
  // Whether what is made from it has to wait, or be made again.
  bool is_in_doubt(uint32_t input) const;
  std::vector<uint32_t> passed() const { return in_state(State::kPassed); }
  std::vector<uint32_t> damaged() const { return in_state(State::kDamaged); }

  // These three are for a pending file. Its last byte settles it, as does a wrong piece.
  uint64_t hashed_bytes(uint32_t input) const { return inputs_[input].hashed_bytes; }
  // Takes what is new among these bytes, which must leave no gap.
  void add(uint32_t input, uint64_t offset, Bytes bytes);
  // Reads whatever is still wanted before `end`, through a buffer of kBufferBytes.
  void read_until(uint32_t input, uint64_t end, const StreamBuffer& buffer);

  // Reads the rest of those that are pending, and then does as the next.
  void finish(std::span<const uint32_t> inputs, size_t lanes);
  void finish_all(size_t lanes) { finish(in_state(State::kPending), lanes); }
  // An input error, with the remedy, if any file is damaged.
  void refuse_damaged() const;

 private:
  enum class State : uint8_t { kUnwanted, kPending, kPassed, kDamaged };

  // Without its tensor's name, which would take most of the memory.
  struct WrittenPiece {
    uint64_t offset_bytes;
    uint64_t end_bytes;
    Hash hash;
  };

  struct Input {
    const InputFile* file = nullptr;
    std::atomic<State> state = State::kUnwanted;
    std::atomic<uint64_t> hashed_bytes = 0;
    std::unique_ptr<PublishedHasher> hasher;
    // In place of that.
    std::vector<WrittenPiece> pieces;
    size_t passed_pieces = 0;
    std::unique_ptr<Hasher> piece_hasher;  // of the next one

    // False if a piece that ends among these bytes is wrong.
    bool add_to_pieces(uint64_t offset, Bytes bytes);
  };

  std::vector<uint32_t> in_state(State state) const;

  const PlanSource& source_;
  const Supervision& supervision_;
  SourceHashes hashes_;
  std::string manifest_;  // empty unless some input has pieces
  std::deque<Input> inputs_;
};

}  // namespace kconv
