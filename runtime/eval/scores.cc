#include "runtime/eval/scores.h"

#include "quant/error.h"
#include "runtime/cpu/kernels.h"

namespace kconv {
namespace {

// llama-perplexity leaves out tokens that the base gives less than this, and so do we.
constexpr double kLeastLogProbability = -16;

// What a model expects to follow one position.
struct Distribution {
  std::span<const float> logits;
  std::vector<float> probabilities;
  double log_total = 0;

  void assign(std::span<const float> row) {
    logits = row;
    probabilities.assign(row.begin(), row.end());
    log_total = softmax(probabilities, 1);
  }
  double log_probability(size_t token) const { return logits[token] - log_total; }
  auto top_token() const { return std::ranges::max_element(logits) - logits.begin(); }
};

double divergence_of(const Distribution& model, const Distribution& base) {
  double sum = 0;
  for (size_t token = 0; token < base.logits.size(); ++token) {
    if (base.log_probability(token) <= kLeastLogProbability) continue;
    sum += base.probabilities[token] * (base.log_probability(token) - model.log_probability(token));
  }
  return sum;
}

// Calls `score(distributions, next_token)` at each scored position. Returns the number of batches.
template <class Score>
size_t for_each_position(std::span<Predictions* const> models, const Chunks& chunks,
                         const EvaluationOptions& options, bool has_traces, const Score& score) {
  MemoryPlan plan(chunks);
  // A comparison keeps each position's divergence.
  plan.add_fixed((models.size() - 1) * kF32.bytes_for(chunks.count() * chunks.scored_count()));
  for (Predictions* model : models) model->plan(plan, has_traces);
  const size_t batch_chunks = plan.chunks_per_batch(options.memory);

  const size_t width = models.front()->vocabulary_size();
  std::vector<std::vector<float>> logits(models.size());
  std::vector<Distribution> distributions(models.size());
  const auto score_rows = [&](size_t chunk, size_t first, size_t rows) {
    for (size_t i = 0; i < models.size(); ++i) {
      logits[i].resize(rows * width);
      models[i]->logits(chunk, first, logits[i]);
    }
    for (size_t row = 0; row < rows; ++row) {
      for (size_t i = 0; i < models.size(); ++i) {
        distributions[i].assign(std::span(logits[i]).subspan(row * width, width));
      }
      score(distributions, chunks.some(chunk)[chunks.first_scored() + first + row + 1]);
    }
  };

  TokenProgress progress(options.supervision, "evaluating", models.size() * chunks.tokens.size());
  for_each_slice(
      chunks.count(),
      [&](size_t first_chunk, size_t count) {
        for (Predictions* model : models) model->start_batch(first_chunk, count, progress);
        for (size_t chunk = first_chunk; chunk < first_chunk + count; ++chunk) {
          for_each_slice(
              chunks.scored_count(),
              [&](size_t first, size_t rows) { score_rows(chunk, first, rows); },
              logit_rows(width));
          progress.advance(0);
        }
      },
      batch_chunks);
  for (Predictions* model : models) model->end_batches();
  if (options.confirm_models) options.confirm_models();
  return divide_up(chunks.count(), batch_chunks);
}

TokenProgress continuation_progress(const Chunks& chunks, const EvaluationOptions& options,
                                    size_t models) {
  return {options.supervision, "generating",
          models * Traces::kContinuations * Traces::continuation_length(chunks)};
}

std::vector<double> layer_differences(std::span<const float> sketches, std::span<const float> base,
                                      size_t tokens) {
  std::vector<Mean> means(base.size() / kSketchWidth / tokens);
  for (size_t first = 0; first < base.size(); first += kSketchWidth) {
    double difference = 0;
    double length = 1e-30;
    for (size_t i = first; i < first + kSketchWidth; ++i) {
      difference += std::pow(double{sketches[i]} - base[i], 2);
      length += std::pow(base[i], 2);
    }
    means[first / kSketchWidth / tokens].add(std::sqrt(difference / length));
  }
  std::vector<double> differences;
  for (const Mean& mean : means) differences.push_back(mean.value());
  return differences;
}

}  // namespace

double Comparison::divergence_percentile(double share) const {
  const double place = share * static_cast<double>(divergences.size() - 1);
  return std::lerp(divergences[static_cast<size_t>(place)],
                   divergences[static_cast<size_t>(std::ceil(place))], place - std::floor(place));
}

size_t Comparison::identical_continuations() const {
  size_t identical = 0;
  for_each_slice(
      continuations.size(),
      [&](size_t first, size_t count) {
        identical += std::ranges::equal(std::span(continuations).subspan(first, count),
                                        std::span(base_continuations).subspan(first, count))
                         ? 1
                         : 0;
      },
      continuations.size() / Traces::kContinuations);
  return identical;
}

size_t Comparison::expert_count() const {
  size_t count = 0;
  for (const auto& [layer, is_reached] : coverage) count += is_reached.size();
  return count;
}

size_t Comparison::unjudged_experts() const {
  size_t count = 0;
  for (const auto& [layer, is_reached] : coverage) count += std::ranges::count(is_reached, false);
  return count;
}

Perplexity measure_perplexity(Predictions& model, const Chunks& chunks,
                              const EvaluationOptions& options, bool has_traces) {
  Perplexity result;
  result.batches = for_each_position(std::array{&model}, chunks, options, has_traces,
                                     [&](std::span<const Distribution> expected, Token next) {
                                       result.loss.add(-expected[0].log_probability(next));
                                     });
  TokenProgress progress = continuation_progress(chunks, options, 1);
  if (has_traces) model.traces(progress);
  return result;
}

Comparison compare_models(Predictions& model, Predictions& base, const Chunks& chunks,
                          const EvaluationOptions& options) {
  require(model.vocabulary_size() == base.vocabulary_size());
  Comparison result;
  result.divergences.reserve(chunks.count() * chunks.scored_count());
  result.batches = for_each_position(
      std::array{&model, &base}, chunks, options, true,
      [&](std::span<const Distribution> expected, Token next) {
        result.loss.add(-expected[0].log_probability(next));
        result.base_loss.add(-expected[1].log_probability(next));
        result.loss_change.add(expected[1].log_probability(next) -
                               expected[0].log_probability(next));
        const double divergence = divergence_of(expected[0], expected[1]);
        result.divergence.add(divergence);
        result.divergences.push_back(static_cast<float>(divergence));
        result.same_top_token.add(expected[0].top_token() == expected[1].top_token() ? 1 : 0);
      });
  std::ranges::sort(result.divergences);
  result.coverage = model.coverage();

  TokenProgress progress = continuation_progress(chunks, options, 2);
  Traces base_traces = base.traces(progress);
  Traces traces = model.traces(progress);
  if (model.layer_count() == base.layer_count()) {
    result.layer_differences =
        layer_differences(traces.sketches, base_traces.sketches, chunks.length);
  }
  result.continuations = std::move(traces.continuations);
  result.base_continuations = std::move(base_traces.continuations);
  return result;
}

}  // namespace kconv
