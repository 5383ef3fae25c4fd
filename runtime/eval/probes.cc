#include "runtime/eval/probes.h"

#include <random>

#include "convert/recipes/roles.h"
#include "formats/imatrix.h"
#include "runtime/cpu/kernels.h"
#include "runtime/eval/observation.h"

namespace kconv {
namespace {

constexpr size_t kProbedTokens = 256;
constexpr size_t kMostProbedChunks = 16;
constexpr float kNoiseShare = 0.3F;  // of the median magnitude of a weight's outputs

// One weight's noise, in one copy of one chunk.
class Probe {
 public:
  Probe(std::string_view name, size_t chunk)
      : name_(name), random_(hash_of(bytes_of(name)).low + chunk) {}

  std::string_view name() const { return name_; }
  // Steps are the embedding, then each layer's attention and feed-forward network, then the head.
  size_t step(size_t layer_count) const {
    const LayerName parts(name_);
    if (!parts.layer) return name_ == kLookUpName ? 0 : 2 * layer_count + 1;
    return 2 * *parts.layer + (parts.rest.starts_with("ffn_") ? 2 : 1);
  }

  void disturb(Backend& backend, View outputs) {
    if (!deviation_) deviation_ = deviation_for(backend, outputs.head(0));
    const Activations noise = backend.allocate(outputs.tokens, outputs.heads * outputs.width);
    std::vector<float> values(noise.tokens * noise.width);
    for_each_slice(
        values.size(),
        [&, deviation = *deviation_](size_t first, size_t count) {
          const uint64_t signs = random_();
          for (size_t i = 0; i < count; ++i) {
            values[first + i] = static_cast<float>(signs >> i & 1) * 2 * deviation - deviation;
          }
        },
        64);
    backend.upload(values, noise);
    backend.add(noise.split(outputs.heads), outputs);
  }

  void add_divergence(double divergence) { divergence_.add(divergence); }
  double sensitivity() const {
    const double deviation = deviation_.value_or(0);
    return deviation > 0 ? std::max(divergence_.value(), 0.0) / (deviation * deviation) : 0;
  }

 private:
  // About what three bits do. The median leaves out the few outputs that are huge.
  static float deviation_for(Backend& backend, View outputs) {
    std::vector<float> values(outputs.tokens * outputs.width);
    backend.download(outputs, values);
    for (float& value : values) value = std::isfinite(value) ? std::abs(value) : 0;
    const auto middle = values.begin() + std::ssize(values) / 2;
    std::ranges::nth_element(values, middle);
    return kNoiseShare * *middle;
  }

  std::string_view name_;
  std::mt19937_64 random_;
  std::optional<float> deviation_;
  Mean divergence_;
};

// An undisturbed chunk before some step, from which the next pass can start.
struct Waypoint {
  Activations states;
  size_t step = 0;  // 0 if there are no states yet
};

// Copy 0 is left alone, and another starts from it at the step where its noise comes in.
class ProbePass {
 public:
  ProbePass(const Engine& engine, const Chunks& chunks, std::span<Probe> probes,
            TokenProgress& progress)
      : engine_(engine),
        backend_(engine.backend()),
        layers_(engine.network().layer_count()),
        chunks_(chunks),
        probes_(probes),
        progress_(progress),
        states_(backend_.allocate((probes.size() + 1) * chunks.length,
                                  engine.network().state_width())) {}

  // Starts at the waypoint, and moves it on to `next_step`.
  void run(size_t chunk, Waypoint& waypoint, size_t next_step) {
    const size_t first_step = waypoint.step;
    if (first_step == 0) {
      embed(chunk);
    } else {
      backend_.copy(waypoint.states, copy_of(0));
    }
    for (size_t step = std::max<size_t>(first_step, 1); step <= 2 * layers_ + 1; ++step) {
      if (step == next_step) {
        backend_.copy(copy_of(0), waypoint.states);
        waypoint.step = step;
      }
      if (step <= 2 * layers_) take_step(step);
    }
    start_copies(2 * layers_ + 1);
    for_each_slice(
        chunks_.scored_count(), [&](size_t first, size_t rows) { score(first, rows); },
        logit_rows(engine_.network().vocabulary_size()));
  }

 private:
  View copy_of(size_t copy) const { return states_.rows(copy * chunks_.length, chunks_.length); }

  void embed(size_t chunk) {
    engine_.embed(chunks_.some(chunk), 0, copy_of(0));
    const uint64_t hidden = engine_.loaded().model().find("token_embd.weight")->columns();
    for (const size_t end = start_copies(0); started_ < end; ++started_) {
      probes_[started_].disturb(backend_, copy_of(started_ + 1).part(0, hidden));
    }
  }

  // Progress is in tokens through all of a model's steps.
  void count(double tokens) { progress_.advance(tokens / static_cast<double>(2 * layers_ + 1)); }

  // Gives the number of probes that have started by the end of the step.
  size_t start_copies(size_t step) {
    size_t end = started_;
    while (end < probes_.size() && probes_[end].step(layers_) <= step) {
      backend_.copy(copy_of(0), copy_of(++end));
    }
    return end;
  }

  Observation disturbing(Probe& probe) {
    return {backend_, [this, &probe](const WeightInputs& in) {
              if (in.name == probe.name() && in.outputs.tokens != 0) {
                probe.disturb(backend_, in.outputs);
              }
            }};
  }

  // Experts are read once for all the copies that go together.
  void take_step(size_t step) {
    const size_t layer = (step - 1) / 2;
    const bool has_experts = step % 2 == 0 && engine_.network().has_experts(layer);
    const auto take = [&](size_t first, size_t copies) {
      const View states = states_.rows(first * chunks_.length, copies * chunks_.length);
      const auto tokens = static_cast<double>((first == 0 ? copies - 1 : copies) * chunks_.length);
      const ExpertWatch watch(backend_, [&](double share) { count(share * tokens); });
      if (step % 2 == 0) {
        engine_.feed_forward(layer, states);
      } else {
        engine_.attend(layer, engine_.network().make_past(layer, chunks_.length), 0, states);
      }
      if (!has_experts) count(tokens);
    };
    const size_t end = start_copies(step);
    for_each_slice(started_ + 1, take, has_experts ? started_ + 1 : 1);
    for (; started_ < end; ++started_) {
      const Observation observation = disturbing(probes_[started_]);
      take(started_ + 1, 1);
    }
    if (step % 2 == 0) engine_.check();
  }

  void score(size_t first, size_t rows) {
    const size_t width = engine_.network().vocabulary_size();
    const auto predict = [&](size_t copy, std::vector<float>& logits) {
      logits.resize(rows * width);
      engine_.logits(copy_of(copy).rows(chunks_.first_scored() + first, rows), logits);
      count(copy == 0 ? 0
                      : static_cast<double>(rows * chunks_.length) /
                            static_cast<double>(chunks_.scored_count()));
    };
    std::vector<float> base;
    predict(0, base);
    std::vector<float> chances = base;
    std::vector<double> base_totals;
    for (size_t row = 0; row < rows; ++row) {
      base_totals.push_back(softmax(std::span(chances).subspan(row * width, width), 1));
    }
    std::vector<float> logits;
    for (size_t i = 0; i < probes_.size(); ++i) {
      {
        const Observation observation = disturbing(probes_[i]);
        predict(i + 1, logits);
      }
      for (size_t row = 0; row < rows; ++row) {
        double shift = 0;
        double total = 0;
        for (size_t at = row * width; at < (row + 1) * width; ++at) {
          shift += double{chances[at]} * (base[at] - logits[at]);
          total += chances[at];
        }
        const double log_total = softmax(std::span(logits).subspan(row * width, width), 1);
        probes_[i].add_divergence(shift / total + log_total - base_totals[row]);
      }
    }
  }

  const Engine& engine_;
  Backend& backend_;
  size_t layers_;
  const Chunks& chunks_;
  std::span<Probe> probes_;
  TokenProgress& progress_;
  Activations states_;
  size_t started_ = 0;
};

}  // namespace

Chunks chunks_for_probes(const Chunks& chunks, size_t names, std::optional<size_t> count) {
  Chunks some{std::min(chunks.length, kProbedTokens), {}, chunks.bos};
  // On average a copy goes through half of the layers.
  const size_t usual =
      std::clamp<size_t>(2 * chunks.tokens.size() / (names * some.length), 1, kMostProbedChunks);
  const size_t taken = std::min(count.value_or(usual), chunks.count());
  for (size_t i = 0; i < taken; ++i) {
    std::ranges::copy(chunks.some((2 * i + 1) * chunks.count() / (2 * taken)).first(some.length),
                      std::back_inserter(some.tokens));
  }
  return some;
}

std::vector<float> probe(const Engine& engine, const Chunks& chunks,
                         std::span<const std::string> names, size_t most_copies,
                         const Supervision& supervision, ProbeTally& tally,
                         const std::function<void()>& on_tally) {
  const size_t layers = engine.network().layer_count();
  const auto tokens_of = [&](size_t probe_count) {
    uint64_t steps = 0;
    for (size_t i = 0; i < probe_count; ++i) {
      steps += 2 * layers + 2 - std::max<size_t>(Probe(names[i % names.size()], 0).step(layers), 1);
    }
    return chunks.length * steps / (2 * layers + 1);
  };
  TokenProgress progress(supervision, "probing", tokens_of(chunks.count() * names.size()));
  progress.skip(static_cast<double>(tokens_of(tally.done)));
  for (size_t chunk = tally.done / names.size(); chunk < chunks.count(); ++chunk) {
    std::vector<Probe> probes;
    for (const std::string& name : names.subspan(tally.done % names.size())) {
      probes.emplace_back(name, chunk);
    }
    Waypoint waypoint{engine.backend().allocate(chunks.length, engine.network().state_width())};
    for_each_slice(
        probes.size(),
        [&](size_t first, size_t count) {
          const size_t next = first + count;
          ProbePass(engine, chunks, std::span(probes).subspan(first, count), progress)
              .run(chunk, waypoint, next < probes.size() ? probes[next].step(layers) : 0);
          for (size_t i = first; i < next; ++i) {
            tally.sums[tally.done++ % names.size()] += probes[i].sensitivity();
          }
          on_tally();
        },
        std::max<size_t>(most_copies, 2) - 1);
  }
  std::vector<float> means;
  for (const double sum : tally.sums) {
    const double mean = sum / static_cast<double>(chunks.count());
    means.push_back(mean <= kF32.limit ? static_cast<float>(mean) : 0);
  }
  return means;
}

}  // namespace kconv
