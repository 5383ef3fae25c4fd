#include "formats/transposer.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>

#include "formats/io/read_only_file.h"
#include "formats/io/stream_buffer.h"
#include "quant/error.h"

namespace kconv {
// It has a name because the Transposer's own classes hold these.
namespace transposing {

constexpr uint64_t kSide = 16;
// Readers are spread over two bands of codes as they pass from one to the next, and need scales.
constexpr uint64_t kBandsHeld = 3;

struct StoredMatrices {
  Extent data;
  uint64_t lines;
  uint64_t columns;
  uint64_t element_bytes;
  ZeroRanges* const& zeros;

  uint64_t line_bytes() const { return columns * element_bytes; }
  uint64_t column_bytes() const { return lines * element_bytes; }
};

// Lines are often a power of two apart and would evict each other, so squares are copied out first.
template <class Element>
void transpose_block(const uint8_t* from, uint64_t from_stride, uint64_t lines, uint64_t columns,
                     uint8_t* to, uint64_t to_stride) {
  constexpr uint64_t kSize = sizeof(Element);
  for (uint64_t column = 0; column < columns; column += kSide) {
    for (uint64_t line = 0; line < lines; line += kSide) {
      const uint8_t* in = from + line * from_stride + column * kSize;
      uint8_t* out = to + column * to_stride + line * kSize;
      if (line + kSide <= lines && column + kSide <= columns) {
        std::array<std::array<Element, kSide>, kSide> square;
        for (uint64_t i = 0; i < kSide; ++i) {
          std::memcpy(&square[i], in + i * from_stride, kSide * kSize);
        }
        for (uint64_t j = 0; j < kSide; ++j) {
#pragma GCC unroll 16
          for (uint64_t i = 0; i < kSide; ++i) store(out + j * to_stride + i * kSize, square[i][j]);
        }
        continue;
      }
      for (uint64_t j = 0; j < std::min(kSide, columns - column); ++j) {
        for (uint64_t i = 0; i < std::min(kSide, lines - line); ++i) {
          store(out + j * to_stride + i * kSize, load<Element>(in + i * from_stride + j * kSize));
        }
      }
    }
  }
}

// Consecutive rows of the result: some columns of one matrix, or whole matrices. Every thread that
// needs a band helps to fill it.
class Band {
 public:
  // `memory` is null, or large enough.
  Band(const StoredMatrices& source, uint64_t first_row, uint64_t rows,
       std::unique_ptr<StreamBuffer> memory = nullptr)
      : source_(source),
        first_row_(first_row),
        columns_(std::min(rows, source.columns)),
        memory_(memory ? std::move(memory)
                       : std::make_unique<StreamBuffer>(rows * source.column_bytes())),
        bytes_(memory_->bytes().first(rows * source.column_bytes())),
        block_lines_(std::max(kSide, round_down(kMiB / source.line_bytes(), kSide))),
        blocks_(rows / columns_ * divide_up(source.lines, block_lines_)) {}

  Bytes filled(bool is_streamed) {
    if (is_filled_) return bytes_;
    for (size_t i = next_block_++; i < blocks_.size(); i = next_block_++) finish(i, is_streamed);
    for (size_t i = 0; i < blocks_.size(); ++i) finish(i, is_streamed);
    is_filled_ = true;
    return bytes_;
  }

  std::unique_ptr<StreamBuffer> take_memory() { return std::move(memory_); }

 private:
  struct Block {
    std::mutex mutex;
    bool is_done = false;
  };

  // After a failed read, each thread that needs the block tries it and fails for itself.
  void finish(size_t index, bool is_streamed) {
    const std::lock_guard lock(blocks_[index].mutex);
    if (!blocks_[index].is_done) fill(index, is_streamed);
    blocks_[index].is_done = true;
  }

  void fill(size_t index, bool is_streamed) const {
    thread_local const StreamBuffer space(Transposer::kThreadBytes);
    constexpr uint64_t kSpaceBytes = Transposer::kThreadBytes - kStreamAlignment;
    const uint64_t size = source_.element_bytes;
    const uint64_t matrix = index / divide_up(source_.lines, block_lines_);
    const uint64_t first_line = index % divide_up(source_.lines, block_lines_) * block_lines_;
    const uint64_t end_line = std::min(first_line + block_lines_, source_.lines);
    // Lines too long for the space are taken singly, and in parts.
    const bool is_long = block_lines_ * source_.line_bytes() > kSpaceBytes;
    const uint64_t lines = is_long ? 1 : end_line - first_line;
    const auto transpose = size == 4   ? transpose_block<uint32_t>
                           : size == 2 ? transpose_block<uint16_t>
                                       : transpose_block<uint8_t>;
    for (uint64_t line = first_line; line < end_line; line += lines) {
      for (uint64_t column = 0; column < columns_; column += kSpaceBytes / size) {
        const uint64_t columns = std::min(columns_ - column, kSpaceBytes / size);
        const uint64_t at = source_.data.offset_bytes +
                            ((first_row_ / source_.columns + matrix) * source_.lines + line) *
                                source_.line_bytes() +
                            (first_row_ % source_.columns + column) * size;
        const MutableBytes stored =
            space.for_transfer(at, (lines - 1) * source_.line_bytes() + columns * size);
        const File& file = *source_.data.input->file;
        is_streamed ? file.stream_in(at, stored) : file.read(at, stored);
        if (source_.zeros != nullptr) source_.zeros->scan(source_.data.input->index, at, stored);
        transpose(stored.data(), source_.line_bytes(), lines, columns,
                  &bytes_[(matrix * columns_ + column) * source_.column_bytes() + line * size],
                  source_.column_bytes());
      }
    }
  }

  const StoredMatrices& source_;
  uint64_t first_row_;
  uint64_t columns_;
  std::unique_ptr<StreamBuffer> memory_;
  MutableBytes bytes_;
  uint64_t block_lines_;
  std::vector<Block> blocks_;
  std::atomic<size_t> next_block_ = 0;
  std::atomic<bool> is_filled_ = false;
};

class BandCache {
 public:
  void resize(uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    entries_.clear();
    held_bytes_ = 0;
    capacity_bytes_ = bytes;
  }

  void copy(const StoredMatrices& source, uint64_t offset, MutableBytes into, bool is_streamed) {
    const uint64_t most_rows =
        std::max<uint64_t>(1, capacity_bytes_ / kBandsHeld / source.column_bytes());
    const uint64_t band_rows = divide_up(source.columns, divide_up(source.columns, most_rows));
    while (!into.empty()) {
      const uint64_t row = offset / source.column_bytes();
      const uint64_t first = row - row % source.columns % band_rows;
      const auto release = [this](Entry* entry) {
        const std::lock_guard lock(mutex_);
        if (--entry->readers == 0) is_released_.notify_all();
      };
      const std::unique_ptr<Entry, decltype(release)> entry(
          &acquire(source, first, std::min(band_rows, source.columns - first % source.columns)),
          release);
      const Bytes rest =
          entry->band->filled(is_streamed).subspan(offset - first * source.column_bytes());
      const size_t size_bytes = std::min(rest.size(), into.size());
      std::memcpy(into.data(), rest.data(), size_bytes);
      into = into.subspan(size_bytes);
      offset += size_bytes;
    }
  }

 private:
  struct Entry {
    const StoredMatrices* source;
    uint64_t first_row;
    uint64_t charged_bytes;
    std::unique_ptr<Band> band;
    size_t readers = 0;
  };

  // A thread holds one band at a time, so waiting for room cannot go on for ever.
  Entry& acquire(const StoredMatrices& source, uint64_t first_row, uint64_t rows) {
    // Small bands are charged more than they hold, which keeps the list short.
    constexpr uint64_t kLeastCharge = 256 * kKiB;
    const uint64_t bytes = std::max(rows * source.column_bytes(), kLeastCharge);
    std::unique_lock lock(mutex_);
    while (true) {
      const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
        return entry.source == &source && entry.first_row == first_row;
      });
      if (found != entries_.end()) {
        entries_.splice(entries_.end(), entries_, found);
        ++found->readers;
        return *found;
      }
      if (entries_.empty() || held_bytes_ + bytes <= capacity_bytes_) {
        entries_.push_back(
            {&source, first_row, bytes, std::make_unique<Band>(source, first_row, rows)});
        held_bytes_ += bytes;
      } else if (const auto idle = std::ranges::find(entries_, 0, &Entry::readers);
                 idle != entries_.end()) {
        // Clearing new pages costs as much as transposing into them.
        if (idle->charged_bytes == bytes && bytes > kLeastCharge) {
          *idle = {&source, first_row, bytes,
                   std::make_unique<Band>(source, first_row, rows, idle->band->take_memory())};
          continue;
        }
        held_bytes_ -= idle->charged_bytes;
        entries_.erase(idle);
      } else {
        is_released_.wait(lock);
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable is_released_;
  std::list<Entry> entries_;  // the latest to be used is last
  uint64_t held_bytes_ = 0;
  uint64_t capacity_bytes_ = 96 * kMiB;
};

}  // namespace transposing

using transposing::Band;
using transposing::BandCache;
using transposing::kBandsHeld;
using transposing::StoredMatrices;

class Transposer::View final : public ReadOnlyFile {
 public:
  View(const StoredMatrices& source, BandCache& bands) : source_(source), bands_(bands) {}

  FileStatus status() const override { return {.size_bytes = source_.data.size_bytes}; }
  void read(uint64_t offset, MutableBytes into) const override {
    bands_.copy(source_, offset, into, false);
  }
  void stream_in(uint64_t offset, MutableBytes into) const override {
    bands_.copy(source_, offset, into, true);
  }
  Bytes map() const override {
    std::unique_lock lock(mutex_);
    if (!whole_) {
      whole_ = std::make_unique<Band>(source_, 0, source_.data.size_bytes / source_.column_bytes());
    }
    lock.unlock();
    return whole_->filled(false);
  }

 private:
  StoredMatrices source_;
  BandCache& bands_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Band> whole_;
};

struct Transposer::State {
  std::mutex mutex;
  std::map<const StoredTensor*, std::pair<InputFile, StoredTensor>> results;
  uint64_t largest_bytes = 0;
  BandCache bands;
  ZeroRanges* zeros = nullptr;
};

Transposer::Transposer() : state_(std::make_unique<State>()) {}
Transposer::~Transposer() = default;

const StoredTensor& Transposer::transposed(const StoredTensor& tensor, const Shape& shape) {
  const std::lock_guard lock(state_->mutex);
  const auto [place, is_new] = state_->results.try_emplace(&tensor);
  auto& [input, result] = place->second;
  if (!is_new) return result;
  const StoredMatrices source{tensor.data, shape.at(shape.size() - 2), shape.back(),
                              tensor.dtype->bits / 8, state_->zeros};
  const InputFile& real = *tensor.data.input;
  input = {real.index, real.name, real.path, std::make_unique<View>(source, state_->bands)};
  input.status = input.file->status();
  input.place_bytes = tensor.data.offset_bytes;
  result = {tensor.name,
            tensor.dtype,
            {tensor.data.size_bytes / source.column_bytes(), source.lines},
            {&input, 0, tensor.data.size_bytes}};
  state_->largest_bytes = std::max(state_->largest_bytes, source.lines * source.line_bytes());
  return result;
}

uint64_t Transposer::useful_bytes() const {
  const std::lock_guard lock(state_->mutex);
  return state_->results.empty() ? 0 : std::max(kLeastBytes, kBandsHeld * state_->largest_bytes);
}

void Transposer::report_to(ZeroRanges* zeros) { state_->zeros = zeros; }

void Transposer::set_memory(uint64_t bytes) { state_->bands.resize(bytes); }

}  // namespace kconv
