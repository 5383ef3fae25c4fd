// Perplexity and KL divergence, by llama-perplexity's method.
#pragma once

#include <cmath>

#include "runtime/eval/predictions.h"

namespace kconv {

class Mean {
 public:
  void add(double value) {
    ++count_;
    sum_ += value;
    squares_ += value * value;
  }
  size_t count() const { return static_cast<size_t>(count_); }
  double value() const { return sum_ / count_; }
  // The standard error.
  double error() const {
    return std::sqrt(std::max(squares_ / count_ - value() * value(), 0.0) /
                     std::max(count_ - 1, 1.0));
  }
  // Of a mean of logarithms, such as a perplexity's. Capped, so that its error is finite too.
  double exponential() const { return std::exp(std::min(value(), 500.0)); }
  double exponential_error() const { return exponential() * error(); }

 private:
  double count_ = 0, sum_ = 0, squares_ = 0;
};

struct EvaluationOptions {
  MemoryLimit memory;
  Supervision supervision;
  // If set, it is called before any result is given or published, and may throw.
  std::function<void()> confirm_models;
};

struct Perplexity {
  Mean loss;  // in nats
  size_t batches = 0;
};

struct Comparison {
  Mean loss, base_loss;
  Mean loss_change;  // token by token, which makes its error far smaller than either's
  Mean divergence;
  Mean same_top_token;
  std::vector<float> divergences;  // in ascending order
  // After each layer, the mean over tokens of |state - base's| / |base's|. Empty if the models have
  // different numbers of layers.
  std::vector<double> layer_differences;
  std::vector<Token> continuations, base_continuations;
  ExpertCoverage coverage;  // of the model
  size_t batches = 0;

  double divergence_percentile(double share) const;
  size_t identical_continuations() const;
  size_t expert_count() const;
  size_t unjudged_experts() const;
};

// `has_traces` is for a model that is being saved.
Perplexity measure_perplexity(Predictions& model, const Chunks& chunks,
                              const EvaluationOptions& options, bool has_traces = false);
// The two must have the same vocabulary.
Comparison compare_models(Predictions& model, Predictions& base, const Chunks& chunks,
                          const EvaluationOptions& options);

}  // namespace kconv
