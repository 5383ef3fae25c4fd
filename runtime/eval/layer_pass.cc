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

Activations pass_chunks(const Engine& engine, const Chunks& chunks, size_t first, size_t count,
                        const LayerObserver& observer, TokenProgress& progress) {
  const Network& network = engine.network();
  Activations states = engine.backend().allocate(count * chunks.length, network.state_width());
  const auto rows_of = [&](size_t chunk) {
    return states.rows(chunk * chunks.length, chunks.length);
  };
  for (size_t chunk = 0; chunk < count; ++chunk) {
    engine.embed(chunks.some(first + chunk), 0, rows_of(chunk));
  }

  const double step =
      static_cast<double>(chunks.length) / static_cast<double>(2 * network.layer_count());
  for (size_t layer = 0; layer < network.layer_count(); ++layer) {
    for (size_t chunk = 0; chunk < count; ++chunk) {
      engine.attend(layer, network.make_past(layer, chunks.length), 0, rows_of(chunk));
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
  return states;
}

size_t logit_rows(size_t vocabulary_size) {
  return std::clamp<size_t>(32 * kMiB / kF32.bytes_for(vocabulary_size), 1, kSliceTokens);
}

}  // namespace kconv
