#include "runtime/eval/layer_pass.h"

#include <cmath>

#include "runtime/eval/observation.h"

namespace kconv {

void TokenProgress::advance(double tokens) {
  done_ += tokens;
  supervision_.check();
  supervision_.report(
      {activity_, std::min(static_cast<uint64_t>(std::llround(done_)), total_), total_, "tokens"});
}

Activations embed_chunks(const Engine& engine, const Chunks& chunks, size_t first, size_t count) {
  Activations states =
      engine.backend().allocate(count * chunks.length, engine.network().state_width());
  for (size_t chunk = 0; chunk < count; ++chunk) {
    engine.embed(chunks.some(first + chunk), 0, states.rows(chunk * chunks.length, chunks.length));
  }
  return states;
}

void pass_layers(const Engine& engine, size_t chunk_length, View states, size_t first_layer,
                 const LayerObserver& observer, TokenProgress& progress) {
  const Network& network = engine.network();
  const size_t count = states.tokens / chunk_length;
  const auto rows_of = [&](size_t chunk) {
    return states.rows(chunk * chunk_length, chunk_length);
  };
  const double step =
      static_cast<double>(chunk_length) / static_cast<double>(2 * network.layer_count());
  for (size_t layer = first_layer; layer < network.layer_count(); ++layer) {
    for (size_t chunk = 0; chunk < count; ++chunk) {
      engine.attend(layer, network.make_past(layer, chunk_length), 0, rows_of(chunk));
      progress.advance(step);
    }
    if (network.has_experts(layer)) {
      const ExpertWatch watch(engine.backend(), [&](double share) {
        progress.advance(share * step * static_cast<double>(count));
      });
      engine.feed_forward(layer, states);
    } else {
      for (size_t chunk = 0; chunk < count; ++chunk) {
        engine.feed_forward(layer, rows_of(chunk));
        progress.advance(step);
      }
    }
    engine.check();
    if (observer) observer(layer, states);
  }
}

Activations pass_chunks(const Engine& engine, const Chunks& chunks, size_t first, size_t count,
                        const LayerObserver& observer, TokenProgress& progress) {
  Activations states = embed_chunks(engine, chunks, first, count);
  pass_layers(engine, chunks.length, states, 0, observer, progress);
  return states;
}

size_t logit_rows(size_t vocabulary_size) {
  return std::clamp<size_t>(32 * kMiB / kF32.bytes_for(vocabulary_size), 1, kSliceTokens);
}

}  // namespace kconv
