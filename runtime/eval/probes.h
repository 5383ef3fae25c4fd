// Finds out how much each weight's error matters, by adding noise to its outputs and measuring the
// KL divergence that results. The method is in docs/evaluate.md.
#pragma once

#include "runtime/eval/scores.h"

namespace kconv {

// The start of each of `count` chunks, spread over the text. Without a count, there are enough for
// probing to take about as long as the rest of calibration.
Chunks chunks_for_probes(const Chunks& chunks, size_t names, std::optional<size_t> count);

// What probing has found so far.
struct ProbeTally {
  uint64_t done = 0;         // probes, counted through all the names for one chunk after another
  std::vector<double> sums;  // for each name
};

// `names` are of weights, or kLookUpName, in the order in which the model uses them. Each has a
// copy of a chunk to itself, and up to `most_copies` of these go through a layer together, which
// does not change the result. Gives the divergence for each unit of variance, or 0 if none was
// seen. It goes on from the tally, and calls `on_tally` each time that has grown.
std::vector<float> probe(const Engine& engine, const Chunks& chunks,
                         std::span<const std::string> names, size_t most_copies,
                         const Supervision& supervision, ProbeTally& tally,
                         const std::function<void()>& on_tally);

}  // namespace kconv
