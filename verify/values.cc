#include "verify/values.h"

#include <algorithm>
#include <cmath>

#include "convert/executor/source_buffer.h"
#include "convert/graph/scratch.h"
#include "quant/error.h"
#include "verify/sample.h"

namespace kconv {
namespace {

constexpr uint64_t kJudgedWeights = 64 * kKiB;
constexpr uint64_t kTaskWeights = 2 * kMiB;

class TileReader {
 public:
  // Grows to what the tile needs.
  void load(const Tensor& tensor, const Tile& tile) {
    std::vector<Extent> reads;
    tensor.list_reads(tile, reads);
    if (const uint64_t needed = SourceBuffer::footprint_bytes(reads);
        needed > capacity_ || !buffer_) {
      capacity_ = needed;
      buffer_ = std::make_unique<SourceBuffer>(needed);
    }
    buffer_->load(std::move(reads));
  }

  void read(const Tensor& tensor, const Tile& part, const Codec& codec, const Scratch& out) const {
    ReadContext context{*buffer_};
    tensor.read(part, codec, context, out.bytes().first(codec.bytes_for(part.weights())));
  }

 private:
  uint64_t capacity_ = 0;
  std::unique_ptr<SourceBuffer> buffer_;
};

// F32 for numbers, and otherwise the type that the tensor is stored in.
const Codec& compared_type(const Tensor& tensor) {
  return tensor.yields(kF32) ? kF32 : tensor.exact_codec();
}

bool has_overflowed(float expected, float found) {
  return std::isinf(found) && (found < 0 ? -expected : expected) > kF16.limit;
}

std::optional<Excess> judge_tile(const TensorPair& pair, const Tile& tile,
                                 std::array<TileReader, 2>& readers) {
  readers[0].load(*pair.expected, tile);
  readers[1].load(*pair.found, tile);
  const Codec& codec = compared_type(*pair.found);
  for (const Tile& part : cut_tile(tile, kJudgedWeights)) {
    const Scratch expected(divide_up(codec.bytes_for(part.weights()), sizeof(float)));
    const Scratch found(expected.floats().size());
    expected.floats().back() = found.floats().back() = 0;
    readers[0].read(*pair.expected, part, codec, expected);
    try {
      readers[1].read(*pair.found, part, codec, found);
    } catch (const Error& failure) {
      if (failure.kind() != ErrorKind::kInput) throw;
      return Excess{part.first_row, "holds NaN or infinity"};
    }
    if (std::ranges::equal(expected.bytes(), found.bytes())) continue;
    if (codec != kF32) return Excess{part.first_row, "differs from the source's"};
    if (pair.expected->may_be_infinite() &&
        has_overflowed(expected.floats()[0], found.floats()[0])) {
      continue;
    }
    if (std::optional<Excess> excess =
            find_excess(pair.tolerance, expected.floats(), found.floats(), part.column_count)) {
      excess->row += part.first_row;
      return excess;
    }
  }
  return std::nullopt;
}

// ggml cannot tell whether a shape starts with sizes of 1.
Shape essential_shape(const Tensor& tensor) {
  Shape shape = tensor.shape();
  shape.erase(shape.begin(), std::ranges::find_if(shape, [](uint64_t size) { return size != 1; }));
  return shape;
}

bool report_if_unlike(const TensorPair& pair, Verdict& verdict) {
  if (essential_shape(*pair.found) == essential_shape(*pair.expected) &&
      compared_type(*pair.found) == compared_type(*pair.expected)) {
    return false;
  }
  verdict.problems.push_back(tensor_problem(
      ProblemKind::kOtherSource, pair.path, pair.name,
      fmt::format("is {} {}, but the source gives {} {}", pair.found->exact_codec().name,
                  to_string(pair.found->shape()), pair.expected->exact_codec().name,
                  to_string(pair.expected->shape()))));
  return true;
}

}  // namespace

void compare_values(std::vector<TensorPair> pairs, const VerifyOptions& options, Verdict& verdict) {
  std::erase_if(pairs, [&](const TensorPair& pair) { return report_if_unlike(pair, verdict); });
  std::vector<std::pair<size_t, Tile>> tasks;
  for (size_t i = 0; i < pairs.size(); ++i) {
    for (const Tile& tile : cut_tile(pairs[i].found->whole(), kTaskWeights)) {
      tasks.emplace_back(i, tile);
    }
  }
  const std::vector<bool> sample = choose_sample(tasks.size(), options.sample);
  const uint64_t chosen = std::ranges::count(sample, true);
  verdict.comparable_count += tasks.size();
  verdict.compared_count += chosen;

  std::vector<std::array<TileReader, 2>> readers(
      std::min<size_t>(resolve_threads(options.threads) + 2, 32));
  std::vector<std::optional<Excess>> excesses(tasks.size());
  std::atomic<uint64_t> done = 0;
  const auto judge = [&](size_t lane, size_t i) {
    if (!sample[i]) return;
    excesses[i] = judge_tile(pairs[tasks[i].first], tasks[i].second, readers[lane]);
    ++done;
  };
  run_lanes(readers.size(), tasks.size(), options.supervision, judge,
            [&] { options.supervision.report({"comparing", done, chosen, "pieces"}); });

  const TensorPair* reported = nullptr;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const TensorPair& pair = pairs[tasks[i].first];
    const std::optional<Excess>& excess = excesses[i];
    if (!excess || reported == &pair) continue;
    reported = &pair;
    verdict.problems.push_back(
        tensor_problem(ProblemKind::kLargeError, pair.path, pair.name,
                       fmt::format("{} in the rows from {}", excess->description, excess->row)));
  }
}

}  // namespace kconv
