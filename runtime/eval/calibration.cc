#include "runtime/eval/calibration.h"

#include <map>

#include "formats/gguf_draft.h"
#include "formats/imatrix.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Shows a backend's inputs to `observer` for as long as it lives.
class Observation {
 public:
  Observation(Backend& backend, InputObserver observer) : backend_(backend) {
    backend.observe(std::move(observer));
  }
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;
  ~Observation() { backend_.observe({}); }

 private:
  Backend& backend_;
};

// The sums of squares of every weight's inputs. Kimi K2's take 1.5 GB, so they live in the output,
// and only the current layer's are in memory.
class SquareSums {
 public:
  // Makes an entry for the weight.
  void list(const WeightInputs& in) {
    if (!places_.emplace(in.name, entries_.size()).second) return;
    entries_.push_back({std::string(in.name), in.is_expert,
                        std::vector<uint64_t>(in.is_expert ? in.matrix_count : 1)});
    std::ranges::copy(
        imatrix_tensors(entries_.back().name, in.matrix_count, in.values.width, in.is_expert),
        std::back_inserter(tensors_));
  }

  // The most that is ever held.
  uint64_t largest_layer_bytes() const {
    std::map<std::string, uint64_t> by_layer;
    uint64_t largest = 0;
    for (const GgufTensor& tensor : tensors_) {
      const std::string block =
          tensor.name.substr(0, tensor.name.find('.', tensor.name.find('.') + 1));
      largest = std::max(largest, by_layer[block] += tensor.size_bytes());
    }
    return largest;
  }

  void create_file(FileSystem& files, const std::string& path, const GgufMetadata& metadata) {
    draft_ = std::make_unique<GgufDraft>(files, path, metadata, tensors_);
  }

  void add(Backend& backend, const WeightInputs& in) {
    const auto found = places_.find(in.name);
    if (found == places_.end()) return;
    const size_t place = found->second;
    std::vector<float>& sums = held_[place];
    if (sums.empty()) {
      sums.resize(in.matrix_count * in.values.width);
      draft_->read(2 * place, writable_bytes(std::span(sums)));
    }
    backend.add_squares(in.values, std::span(sums).subspan(in.matrix * in.values.width,
                                                           in.values.heads * in.values.width));
    entries_[place].tokens[in.matrix] += in.values.tokens;
  }

  void put_away(const std::string& origin) {
    for (auto& [place, sums] : held_) {
      if (find_beyond(sums, kF32.limit)) {
        fail_input(
            "{}: the inputs of \"{}\" are too large to square; check it with \"kconv verify "
            "--checksums\"",
            origin, entries_[place].name);
      }
      draft_->write(2 * place, 0, writable_bytes(std::span(sums)));
    }
    held_.clear();
  }

  std::vector<CalibrationEntry> publish() {
    for (size_t place = 0; place < entries_.size(); ++place) {
      std::vector<float> counts(entries_[place].tokens.begin(), entries_[place].tokens.end());
      draft_->write(2 * place + 1, 0, writable_bytes(std::span(counts)));
    }
    draft_->publish();
    return std::move(entries_);
  }

 private:
  std::map<std::string, size_t, std::less<>> places_;
  std::vector<CalibrationEntry> entries_;
  std::vector<GgufTensor> tensors_;  // the sums and the counts of each entry
  std::unique_ptr<GgufDraft> draft_;
  std::map<size_t, std::vector<float>> held_;
};

}  // namespace

Calibration calibrate(const Engine& engine, const Chunks& chunks, const EvaluationOptions& options,
                      FileSystem& files, const CalibrationOutput& output) {
  SquareSums sums;
  MemoryPlan plan(chunks);
  {
    const Observation listing(engine.backend(), [&](const WeightInputs& in) { sums.list(in); });
    plan.measure(engine, output.has_head);
  }
  // The allocator may still hold one layer's when the next one's are made.
  plan.add_fixed(2 * sums.largest_layer_bytes());
  const size_t batch_chunks = plan.chunks_per_batch(options.memory);
  sums.create_file(files, output.path,
                   imatrix_metadata(output.dataset, chunks.count(), chunks.length));

  const Observation adding(engine.backend(),
                           [&](const WeightInputs& in) { sums.add(engine.backend(), in); });
  TokenProgress progress(options.supervision, "calibrating", chunks.tokens.size());
  for_each_slice(
      chunks.count(),
      [&](size_t first_chunk, size_t count) {
        const Activations states = pass_chunks(
            engine, chunks, first_chunk, count,
            [&](size_t, View) { sums.put_away(engine.origin()); }, progress);
        for_each_slice(
            output.has_head ? states.tokens : 0,
            [&](size_t first, size_t rows) {
              engine.network().logits(states.rows(first, rows));
              progress.advance(0);
            },
            std::min(logit_rows(engine.network().vocabulary_size()), chunks.length));
        sums.put_away(engine.origin());
      },
      batch_chunks);
  return {sums.publish(), divide_up(chunks.count(), batch_chunks)};
}

}  // namespace kconv
