#include "runtime/eval/predictions.h"

#include <random>

#include "runtime/eval/observation.h"
#include "runtime/sequence.h"

namespace kconv {
namespace {

class ModelPredictions final : public Predictions {
 public:
  ModelPredictions(const LoadedModel& loaded, Backend& backend, const Chunks& chunks)
      : engine_(std::make_shared<Engine>(loaded, backend)), chunks_(chunks) {}

  size_t vocabulary_size() const override { return engine_->network().vocabulary_size(); }
  size_t layer_count() const override { return engine_->network().layer_count(); }

  void plan(MemoryPlan& plan, bool has_traces) override {
    plan.measure(*engine_, true);
    has_traces_ = has_traces;
    if (!has_traces) return;
    plan.measure_sequence(*engine_, sequence_length());
    sketches_.reserve(layer_count() * chunks_.length * kSketchWidth);
    plan.add_fixed(kF32.bytes_for(sketches_.capacity()));
  }

  void start_batch(size_t first_chunk, size_t count, TokenProgress& progress) override {
    first_chunk_ = first_chunk;
    states_ = {};
    const RoutingWatch watch(engine_->backend(), std::bind_front(&ModelPredictions::cover, this));
    states_ = pass_chunks(
        *engine_, chunks_, first_chunk, count,
        [&](size_t, View states) {
          if (has_traces_ && first_chunk == 0) sketch(states);
        },
        progress);
  }

  void logits(size_t chunk, size_t first, std::span<float> out) override {
    const size_t row = (chunk - first_chunk_) * chunks_.length + chunks_.first_scored() + first;
    engine_->logits(states_.rows(row, out.size() / vocabulary_size()), out);
  }

  void end_batches() override { states_ = {}; }

  ExpertCoverage coverage() const override { return coverage_; }

  Traces traces(TokenProgress& progress) override {
    Traces traces{std::move(sketches_)};
    for (size_t index = 0; index < Traces::kContinuations; ++index) {
      Sequence sequence(engine_, sequence_length());
      std::vector<Token> next = Traces::prompt(chunks_, index);
      for (size_t i = 0; i < Traces::continuation_length(chunks_); ++i) {
        const std::vector<float> logits = sequence.feed(next);
        next = {static_cast<Token>(std::ranges::max_element(logits) - logits.begin())};
        traces.continuations.push_back(next.front());
        progress.advance(1);
      }
    }
    return traces;
  }

 private:
  size_t sequence_length() const {
    return Traces::prompt_length(chunks_) + Traces::continuation_length(chunks_);
  }

  void cover(const RoutedExperts& experts, const Routing& routing) {
    std::vector<bool>& is_reached = coverage_[experts.layer];
    is_reached.resize(experts.count);
    routing.for_each_choice([&](uint32_t token, uint32_t expert) {
      if (chunks_.is_scored(token % chunks_.length)) is_reached[expert] = true;
    });
  }

  void sketch(View states) {
    std::mt19937_64 signs;
    std::vector<float> state(states.width);
    for (size_t token = 0; token < chunks_.length; ++token) {
      engine_->backend().download(states.rows(token, 1), state);
      append_sketch(state, signs, sketches_);
    }
  }

  std::shared_ptr<const Engine> engine_;
  const Chunks& chunks_;
  bool has_traces_ = false;
  size_t first_chunk_ = 0;
  Activations states_;
  std::vector<float> sketches_;
  ExpertCoverage coverage_;
};

}  // namespace

std::vector<Token> Traces::prompt(const Chunks& chunks, size_t index) {
  const size_t length = prompt_length(chunks);
  const std::span<const Token> window =
      chunks.some(0).subspan(index * (chunks.length - length) / (kContinuations - 1), length);
  std::vector<Token> tokens(window.begin(), window.end());
  if (chunks.bos) tokens.front() = *chunks.bos;
  return tokens;
}

std::unique_ptr<Predictions> predict_with(const LoadedModel& loaded, Backend& backend,
                                          const Chunks& chunks) {
  return std::make_unique<ModelPredictions>(loaded, backend, chunks);
}

}  // namespace kconv
