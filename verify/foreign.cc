#include "verify/foreign.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "convert/executor/source_buffer.h"
#include "convert/graph/scratch.h"
#include "convert/models/gguf_model.h"
#include "convert/replanner.h"
#include "convert/tensor_scales.h"
#include "formats/model_location.h"
#include "quant/error.h"
#include "verify/sample.h"

namespace kconv {
namespace {

// Judged one at a time, so that a little damage is not lost in a large tensor.
constexpr uint64_t kJudgedWeights = 64 * kKiB;
constexpr uint64_t kTaskWeights = 2 * kMiB;

// The relative error of a good encoding halves with each bit. Three times that is out of the
// ordinary, but zeros, whose error is 1, must always be. Floats may have passed through BF16.
double most_error(double bits_per_weight) {
  return std::clamp(3 * 1.6 * std::exp2(0.25 - bits_per_weight), 0.03, 0.95);
}

struct Pair {
  std::string name;
  TensorPtr found;
  TensorPtr expected;
  std::string path;
  std::string_view type;
  double most;
  // Of the part that is furthest out, if any is beyond `most`.
  double worst = 0;
  uint64_t worst_row = 0;
};

struct Reading {
  // Grows to what the tile needs.
  void load(const Tensor& tensor, const Tile& tile) {
    std::vector<Extent> reads;
    tensor.list_reads(tile, reads);
    if (const uint64_t needed = SourceBuffer::footprint_bytes(reads);
        needed > capacity || !buffer) {
      capacity = needed;
      buffer = std::make_unique<SourceBuffer>(needed);
    }
    buffer->load(std::move(reads));
  }

  uint64_t capacity = 0;
  std::unique_ptr<SourceBuffer> buffer;
};

// Infinite if `found` is not finite. Weights too small for a block's F16 scale may be lost.
double error_of(std::span<const float> expected, std::span<const float> found) {
  constexpr double kNegligible = 3e-5;
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const double miss = static_cast<double>(found[i]) - expected[i];
    error += miss * miss;
    energy += static_cast<double>(expected[i]) * expected[i];
  }
  if (error <= kNegligible * kNegligible * static_cast<double>(found.size())) return 0;
  return std::isfinite(error) ? std::sqrt(error / std::max(energy, 1e-60)) : INFINITY;
}

void judge(Pair& pair, const Tile& tile, std::array<Reading, 2>& readings, std::mutex& mutex) {
  readings[0].load(*pair.expected, tile);
  readings[1].load(*pair.found, tile);
  for (const Tile& part : cut_tile(tile, kJudgedWeights)) {
    const Scratch expected(part.weights());
    const Scratch found(part.weights());
    ReadContext from_source{*readings[0].buffer};
    ReadContext from_artifact{*readings[1].buffer};
    pair.expected->read(part, kF32, from_source, expected.bytes());
    double error = INFINITY;
    try {
      pair.found->read(part, kF32, from_artifact, found.bytes());
      error = error_of(expected.floats(), found.floats());
    } catch (const Error& failure) {
      if (failure.kind() != ErrorKind::kInput) throw;
    }
    const std::lock_guard lock(mutex);
    if (error > pair.most &&
        std::pair(error, pair.worst_row) > std::pair(pair.worst, part.first_row)) {
      pair.worst = error;
      pair.worst_row = part.first_row;
    }
  }
}

void judge_all(std::span<Pair> pairs, const VerifyOptions& options, Verdict& verdict) {
  std::vector<std::pair<Pair*, Tile>> tasks;
  for (Pair& pair : pairs) {
    for (const Tile& tile : cut_tile(pair.found->whole(), kTaskWeights)) {
      tasks.emplace_back(&pair, tile);
    }
  }
  const std::vector<bool> sample = choose_sample(tasks.size(), options.sample);
  verdict.comparable_count = tasks.size();
  verdict.compared_count = std::ranges::count(sample, true);
  std::vector<std::array<Reading, 2>> readings(
      std::min<size_t>(resolve_threads(options.threads) + 2, 32));
  std::mutex mutex;
  std::atomic<uint64_t> done = 0;
  const auto carry = [&](size_t lane, size_t i) {
    if (!sample[i]) return;
    judge(*tasks[i].first, tasks[i].second, readings[lane], mutex);
    ++done;
  };
  run_lanes(readings.size(), tasks.size(), options.supervision, carry, [&] {
    options.supervision.report({"comparing", done, verdict.compared_count, "pieces"});
  });
  for (const Pair& pair : pairs) {
    if (pair.worst == 0) continue;
    const std::string cause =
        std::isinf(pair.worst) ? "holds NaN or infinity"
                               : fmt::format("has an error of {:.3g}, where {} stays below {:.2g},",
                                             pair.worst, pair.type, pair.most);
    verdict.problems.push_back(problem_with(
        ProblemKind::kLargeError, pair.path,
        fmt::format("tensor \"{}\" {} in the rows from {}", pair.name, cause, pair.worst_row)));
    verdict.problems.back().tensor = pair.name;
  }
}

// Gives each of `pairs` its counterpart, and drops those that have none.
void match(std::vector<Pair>& pairs, const std::vector<NamedTensor>& source,
           const std::string& path, Verdict& verdict) {
  std::map<std::string_view, TensorPtr> unmatched;
  for (const NamedTensor& named : source) unmatched.emplace(named.name, named.tensor);
  // Some converters store a tied head.
  if (unmatched.contains("token_embd.weight") &&
      std::ranges::count(pairs, "output.weight", &Pair::name) != 0) {
    unmatched.emplace("output.weight", unmatched.at("token_embd.weight"));
  }
  const auto report = [&](ProblemKind kind, const std::string& place, std::string_view name,
                          std::string_view cause) {
    verdict.problems.push_back(
        problem_with(kind, place, fmt::format("tensor \"{}\" {}", name, cause)));
    verdict.problems.back().tensor = name;
  };
  std::vector<std::string> extra;
  for (Pair& pair : pairs) {
    const auto found = unmatched.extract(pair.name);
    if (found.empty()) {
      extra.push_back(pair.name);
    } else if (found.mapped()->rows() != pair.found->rows() ||
               found.mapped()->columns() != pair.found->columns()) {
      report(ProblemKind::kOtherSource, pair.path, pair.name,
             fmt::format("is {}, but the source gives {}", to_string(pair.found->shape()),
                         to_string(found.mapped()->shape())));
    } else if (pair.found->yields(kF32) && found.mapped()->yields(kF32)) {
      pair.expected = found.mapped();
    }
  }
  std::erase_if(pairs, [](const Pair& pair) { return pair.expected == nullptr; });
  for (const auto& [name, tensor] : unmatched) {
    report(ProblemKind::kMissing, path, name, "is in the source, but not here");
  }
  if (extra.empty()) return;
  verdict.warnings.push_back(
      fmt::format("{}: the source has nothing to compare with {} of its tensors, such as \"{}\"",
                  path, extra.size(), extra.front()));
}

Verdict compare_gguf(const GgufModel& gguf, Replanner& source, const VerifyOptions& options) {
  Model model = model_of(gguf, Checks::kNone);
  fold_in_scales(model);
  std::map<std::string_view, const GgufTensor*> stored;
  for (const GgufTensor& tensor : gguf.tensors) stored.emplace(tensor.name, &tensor);
  std::vector<Pair> pairs;
  for (const NamedTensor& named : model.tensors) {
    const GgufTensor& tensor = *stored.at(named.name);
    pairs.push_back({named.name, named.tensor, nullptr, tensor.data.input->path, tensor.codec->name,
                     most_error(8.0 * tensor.codec->block_bytes / tensor.codec->block_weights)});
  }
  const bool is_unsplit =
      stored.contains("blk.0.attn_kv_b.weight") && !stored.contains("blk.0.attn_k_b.weight");
  Model expected = source.gguf() != nullptr ? model_of(*source.gguf(), Checks::kFloatsAndBlocks)
                                            : build_model(Weights(source.checkpoint()), is_unsplit);
  fold_in_scales(expected);
  Verdict verdict;
  match(pairs, expected.tensors, gguf.metadata.origin(), verdict);
  judge_all(pairs, options, verdict);
  return verdict;
}

Verdict compare_checkpoint(const Checkpoint& checkpoint, const Checkpoint& source,
                           const VerifyOptions& options) {
  const Weights found(checkpoint);
  const Weights given(source);
  std::vector<Pair> pairs;
  for (const Weight& weight : found.all()) {
    const double bits = 8.0 * static_cast<double>(weight.stored_bytes) /
                        static_cast<double>(std::max<uint64_t>(1, element_count(weight.shape())));
    // Eight-bit floats have only three bits of fraction.
    pairs.push_back({weight.name, weight.tensor, nullptr, weight.stored->data.input->path,
                     weight.encoding,
                     most_error(weight.encoding.ends_with("FP8") ? 5.5 : bits - 0.5)});
  }
  std::vector<NamedTensor> expected;
  for (const Weight& weight : given.all()) expected.push_back({weight.name, weight.tensor});
  Verdict verdict;
  match(pairs, expected, checkpoint.folder(), verdict);
  judge_all(pairs, options, verdict);
  return verdict;
}

}  // namespace

Verdict compare_foreign(FileSystem& files, const std::string& typed, const VerifyOptions& options) {
  const ModelLocation location = locate_model(files, typed);
  if (options.repairs) {
    fail_usage(
        "{}: has no manifest, so its bytes cannot be made again; leave out --repair, and convert "
        "the source anew",
        typed);
  }
  std::optional<GgufModel> gguf;
  std::optional<Checkpoint> checkpoint;
  try {
    if (location.is_gguf) {
      gguf = read_gguf(files, location.path);
    } else {
      checkpoint.emplace(files, location.path);
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
  }
  Replanner source(files, options.source, "");
  // What cannot be opened is reported by the check of its headers.
  Verdict verdict;
  if (gguf) verdict = compare_gguf(*gguf, source, options);
  if (checkpoint) verdict = compare_checkpoint(*checkpoint, source.checkpoint(), options);
  verdict.notes.emplace_back(
      "with no manifest, tensors are judged by their error, which does not show a few wrong "
      "weights, and keys are not compared");
  return verdict;
}

}  // namespace kconv
